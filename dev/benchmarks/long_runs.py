"""What a long loop leaves in history and in the default store. Its worker is killed on the way."""

import asyncio
import json
import os
import time
import uuid

from countermand.settings.store import stores_of
from countermand.testing import ScriptedModel, Turn
from dev.benchmarks.contenders import Arena, Ours
from dev.benchmarks.frameworks import FRAMEWORKS
from dev.benchmarks.trials import Figures
from dev.interop.environments import QUIET

_RESULT_BYTES = {"pydantic_ai": 1000, "openai_agents": 50, "langgraph": 1000}
_LEFT = 5
"""The turns that are left when the worker is killed."""


async def loops(arena: Arena, counts: list[int], only: str) -> Figures:
    figures: Figures = {}
    async with ScriptedModel() as model:
        os.environ.update(QUIET, OPENAI_BASE_URL=model.url, OPENAI_API_KEY="none")
        for framework in (each for each in FRAMEWORKS if only in each):
            ours = Ours("ours", arena)
            await _add_worker(ours, framework)
            for count in counts:
                name = f"{FRAMEWORKS[framework]}, {count} turns"
                figures[name] = await _loop(ours, model, framework, count)
            await ours.close()
    return figures


async def _add_worker(ours: Ours, framework: str) -> None:
    await ours.add_worker(f"dev.benchmarks.loops.with_{framework}", folder=None)


async def _loop(ours: Ours, model: ScriptedModel, framework: str, count: int) -> Figures:
    size, before = _RESULT_BYTES[framework], await stored(ours)
    calls = [("look_up", {"topic": uuid.uuid4().hex[:8], "size": size}) for _ in range(count - 1)]
    model.turns = [*(Turn(calls=[call]) for call in calls), Turn("Done.")]
    model.turns[-_LEFT] = Turn(calls=[calls[-_LEFT + 1]], hold=True)
    model.journal.entries.clear()
    run = await ours.client.start("read", "go")
    ended, killed = asyncio.ensure_future(run.outcome()), 0.0
    while not ended.done():
        await asyncio.wait([ended], timeout=0.5)
        if not killed and len(model.entries("send")) > count - _LEFT:
            await ours.close()
            model.turns[-_LEFT] = Turn(calls=model.turns[-_LEFT].calls)
            await _add_worker(ours, framework)
            killed = time.time()
        for entry in model.entries("send")[:-1]:
            entry.detail.clear()  # Each has the whole conversation.
    if (outcome := ended.result()).result != "Done.":
        raise RuntimeError(f"the loop did not end well: {outcome.error or outcome.reason}")
    last = model.entries("send")[-1].detail
    described = await ours.client.temporal.get_workflow_handle(run.id).describe()
    history = described.raw_description.workflow_execution_info.history_size_bytes
    after = await stored(ours)
    return {
        "conversation": len(
            json.dumps(last.get("messages") or last["input"], separators=(",", ":"))
        ),
        "history": history,
        "pause": model.entries("send")[1 - _LEFT].time - killed,
        "a turn": history / count,
        "store": sum(after) - sum(before),
        "segments": len(after) - len(before),
    }


async def stored(ours: Ours) -> list[int]:
    await asyncio.sleep(2)  # Temporal lists a new workflow late.
    store = stores_of(ours.client.temporal.data_converter)[-1]
    return [each.size for each in await store.contents("")]
