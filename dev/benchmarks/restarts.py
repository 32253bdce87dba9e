"""The time to a long run's first undo, when it is cancelled after its worker was replaced."""

import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from temporalio.client import WorkflowHandle
from temporalio.worker import Replayer

from dev.benchmarks import calls
from dev.benchmarks.contenders import Arena, Contender, Ours
from dev.benchmarks.rivals import long_run
from dev.benchmarks.trials import Figures


async def first_undo(arena: Arena, count: int) -> Figures:
    plain, ours = Contender("plain", arena), Ours("ours", arena)
    await plain.spawn(long_run.__name__, plain.queue)
    theirs = await arena.temporal.start_workflow(
        "Rooms", count, id=uuid.uuid4().hex, task_queue=plain.queue
    )
    figures: Figures = {"steps": count}
    figures["plain"] = await _trial(
        plain, lambda: plain.spawn(long_run.__name__, plain.queue), theirs, theirs.cancel
    )
    replayer, history = Replayer(workflows=[long_run.Rooms]), await theirs.fetch_history()
    began = time.monotonic()
    await replayer.replay_workflow(history)
    figures["replayer"] = time.monotonic() - began

    await ours.add_worker(calls.__name__)
    run = await ours.client.start("waiting", count)
    handle = arena.temporal.get_workflow_handle(run.id)
    figures["ours"] = await _trial(
        ours, lambda: ours.add_worker(calls.__name__), handle, run.cancel
    )
    return figures


async def _trial(
    contender: Contender,
    add_worker: Callable[[], Awaitable[object]],
    run: WorkflowHandle[Any, Any],
    cancel: Callable[[], Awaitable[object]],
) -> float:
    """In seconds, by the time at which history has the undo scheduled."""
    began = 0.0
    async for event in run.fetch_history_events(wait_new_event=True):
        if event.HasField("timer_started_event_attributes") and not began:
            await contender.close()
            await add_worker()
            began = time.time()
            await cancel()
        elif event.activity_task_scheduled_event_attributes.activity_type.name == "unbook":
            await contender.close()
            return event.event_time.ToMicroseconds() / 1e6 - began
    raise RuntimeError(f"{contender.name} undid nothing")
