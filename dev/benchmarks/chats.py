"""What a run of a long chat costs in history, in the default store and in time: early and late."""

import os
import statistics
import time
import uuid

from countermand.testing import ScriptedModel, Turn
from dev.benchmarks.contenders import Arena, Ours
from dev.benchmarks.frameworks import FRAMEWORKS
from dev.benchmarks.long_runs import stored
from dev.benchmarks.trials import Figures
from dev.interop.environments import QUIET

_SAMPLE = 20


def _words(count: int) -> str:
    return " ".join(uuid.uuid4().hex[:5] for _ in range(count))


async def chats(arena: Arena, turns: int, only: str) -> Figures:
    figures: Figures = {}
    async with ScriptedModel() as model:
        os.environ.update(QUIET, OPENAI_BASE_URL=model.url, OPENAI_API_KEY="none")
        model.choose = lambda messages: Turn(_words(50))
        for framework in (each for each in FRAMEWORKS if only in each):
            ours = Ours("ours", arena)
            await ours.add_worker(f"tests.frameworks.chats.with_{framework}", folder=None)
            await _runs(ours, model, _SAMPLE)
            early = await _sample(ours, model)
            await _runs(ours, model, turns - 3 * _SAMPLE)
            figures[FRAMEWORKS[framework]] = {"early": early, "late": await _sample(ours, model)}
            await ours.close()
    return figures


async def _sample(ours: Ours, model: ScriptedModel) -> Figures:
    before = sum(await stored(ours))
    histories, seconds = zip(*await _runs(ours, model, _SAMPLE), strict=True)
    store = (sum(await stored(ours)) - before) / _SAMPLE
    return {"bytes": statistics.mean(histories) + store, "ms": statistics.median(seconds) * 1000}


async def _runs(ours: Ours, model: ScriptedModel, count: int) -> list[tuple[int, float]]:
    measured = []
    for _ in range(count):
        began = time.monotonic()
        run = await ours.client.start("chat", _words(20), conversation=ours.queue)
        await (handle := ours.client.temporal.get_workflow_handle(run.id)).result()
        took, info = time.monotonic() - began, (await handle.describe()).raw_info
        measured.append((info.history_size_bytes, took))
        model.journal.entries.clear()
    return measured
