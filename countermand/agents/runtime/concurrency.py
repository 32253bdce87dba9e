"""Runs a coroutine that reports as it goes, and ends the tasks that it leaves."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from time import monotonic
from typing import Any

from countermand.agents.base import Reports
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.scrubbed_reports import scrubbed
from countermand.agents.secrets.scrubber import Scrubber
from countermand.model.calls import Report

Deadline = Callable[[], float]
"""Gives a time on the monotonic clock, which a change may bring forward."""
Emit = Callable[[Report], None]
Work = Callable[[Emit], Coroutine[Any, Any, None]]


def relay(work: Work, failed: Callable[[str], Report], scrub: Scrubber) -> Reports:
    """What `work` emits, with no secret in it. Closing the generator cancels it."""
    return scrubbed(_emitted(work, failed, scrub), scrub)


def fault(why: str) -> Report:
    return Report(fault=why)


def unreachable(why: str) -> Report:
    return Report(obstacle=f"unreachable: {why}")


async def _emitted(work: Work, failed: Callable[[str], Report], scrub: Scrubber) -> Reports:
    reports: asyncio.Queue[Report | None] = asyncio.Queue()

    async def run() -> None:
        try:
            await work(reports.put_nowait)
        except Exception as error:
            why = str(error) if isinstance(error, AgentError) else scrub.describe(error)
            reports.put_nowait(failed(why))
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


class Changes:
    """Lets tasks wait for a condition, which is tried again at each `notify`."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def notify(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def until(
        self,
        holds: Callable[[], object],
        seconds: float = math.inf,
        deadline: Deadline | None = None,
    ) -> bool:
        """Says whether it came to hold within `seconds`, and before the `deadline`."""
        limit = monotonic() + seconds
        while not holds():
            left = min(limit, deadline() if deadline else limit) - monotonic()
            if left <= 0:
                return False
            with suppress(TimeoutError):
                async with asyncio.timeout(None if left == math.inf else left):
                    await self._next.wait()
        return True
