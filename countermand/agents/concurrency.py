"""Runs a coroutine that reports as it goes, and ends the tasks that it leaves."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

from countermand.agents.base import Reports
from countermand.model.calls import Report

Emit = Callable[[Report], None]


async def relay(
    work: Callable[[Emit], Coroutine[Any, Any, None]], failed: Callable[[Exception], Report]
) -> Reports:
    """What `work` emits. Closing the generator cancels it."""
    reports: asyncio.Queue[Report | None] = asyncio.Queue()

    async def run() -> None:
        try:
            await work(reports.put_nowait)
        except Exception as error:
            reports.put_nowait(failed(error))
        finally:
            reports.put_nowait(None)

    task = asyncio.create_task(run())
    try:
        while (report := await reports.get()) is not None:
            yield report
    finally:
        await cancel_all([task])


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel tasks and wait for them. anyio can swallow a cancel that lands as it connects."""
    pending = {task for task in tasks if not task.done()}
    while pending:
        for task in pending:
            task.cancel()
        _, pending = await asyncio.wait(pending, timeout=1)


async def pause(seconds: float, until: asyncio.Event) -> bool:
    """Sleep, unless or until the event is set. Says whether it was, and clears it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(max(seconds, 0)):
            await until.wait()
    was_set = until.is_set()
    until.clear()
    return was_set
