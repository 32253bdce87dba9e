"""Waits for events and conditions, and ends tasks."""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic
from typing import Any

Deadline = Callable[[], float]
"""Gives a time on the monotonic clock, which a change may bring forward."""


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
