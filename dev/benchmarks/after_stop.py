"""A run of many steps is stopped with all kept, resumed, and undone. Each is timed."""

import time
import uuid
from collections.abc import Awaitable

import countermand
from countermand import Outcome, Run
from countermand.worker.serve import running
from dev.benchmarks import calls
from dev.benchmarks.contenders import Arena
from dev.benchmarks.trials import Figures

_BUDGETS = {"no budget": None, "a budget": 1_000_000}


async def resume_and_undo(arena: Arena, count: int) -> Figures:
    client = await countermand.connect(arena.temporal, task_queue=uuid.uuid4().hex, config={})
    async with running(client, [calls.__name__]):
        return {name: await _trial(client, count, usd) for name, usd in _BUDGETS.items()}


async def _trial(client: countermand.Client, count: int, usd: int | None) -> Figures:
    figures: Figures = {"steps": count}

    async def timed(name: str, state: str, work: Awaitable[Outcome]) -> Run:
        calls.made.clear()
        began = time.monotonic()
        outcome = await work
        figures[name] = {"s": time.monotonic() - began, "calls": calls.made.total()}
        if (outcome.state, outcome.clean, len(outcome.steps)) != (state, True, count):
            raise RuntimeError(f"{name} did not end well: {outcome.error or outcome.reason}")
        return client.run(outcome.id)

    async def settled(run: Awaitable[Run]) -> Outcome:
        return await (await run).outcome()

    start = client.start(calls.stopping, {"count": count, "fails": 1}, budget=usd)
    old = await timed("run", "failed", settled(start))
    new = await timed("resume", "completed", settled(old.resume({"count": count, "fails": 0})))
    await timed("undo", "completed", new.undo())
    return figures
