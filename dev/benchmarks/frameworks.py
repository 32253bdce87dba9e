"""The time from a cancel until a model's connection is closed, by the model's own log."""

import asyncio
import os
import statistics
import time
import uuid

from countermand.testing import ScriptedModel, Turn
from dev.benchmarks.contenders import Arena, Contender, Ours
from dev.benchmarks.trials import Figures
from dev.interop.environments import QUIET

FRAMEWORKS = {
    "pydantic_ai": "Pydantic AI",
    "openai_agents": "OpenAI Agents",
    "langgraph": "LangGraph",
}
_TURN = Turn("word " * 200, pace=0.1)


async def model_closed(arena: Arena, rounds: int) -> Figures:
    """A default rival's figure is None if the model came to the end of its turn of 20 s."""
    figures: Figures = {}
    async with ScriptedModel([_TURN]) as model:
        os.environ.update(QUIET, OPENAI_BASE_URL=model.url, OPENAI_API_KEY="none")
        for framework, title in FRAMEWORKS.items():
            ours = Ours("ours", arena)
            await ours.add_worker(f"tests.frameworks.planners.with_{framework}")
            tuned, default = Contender("tuned", arena), Contender("default", arena)
            for rival in (tuned, default):
                await rival.spawn(
                    "dev.benchmarks.rivals.frameworks", rival.queue, framework, rival.name
                )
            samples: dict[str, list[float | None]] = {"ours": [], "tuned": []}
            for round in range(rounds + 1):
                for contender in (ours, tuned):
                    samples[contender.name].append(await _trial(contender, model, round / rounds))
            figures[title] = {name: statistics.median(each[1:]) for name, each in samples.items()}
            figures[title]["default"] = await _trial(default, model, 0.5)
            for contender in (ours, tuned, default):
                await contender.close()
    return figures


async def _trial(contender: Contender, model: ScriptedModel, phase: float) -> float | None:
    model.journal.entries.clear()
    if isinstance(contender, Ours):
        run = await contender.client.start("plan", "go")
    else:
        temporal = contender.arena.temporal
        run = await temporal.start_workflow("plan", id=uuid.uuid4().hex, task_queue=contender.queue)
    await model.wait_for("chunk", 3)
    await asyncio.sleep(phase)
    began = time.time()
    await run.cancel()
    while model.working:
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.3)
    return next(((entry.time - began) * 1000 for entry in model.entries("disconnected")), None)
