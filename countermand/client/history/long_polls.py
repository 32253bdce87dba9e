"""Follows many histories with few long polls.

Temporal lets a namespace have about 1,200 at once, and the feed and every `outcome()` need theirs.
So only some of a watcher's children get one. The others are asked about now and then.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator
from weakref import WeakKeyDictionary

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client

from countermand.client.history.reader import History
from countermand.model.views.events import Event

PER_WATCHER = 16
PER_PROCESS = 200
_CHECKS_A_SECOND = 100
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_READS_AT_ONCE = 4

_in_process: WeakKeyDictionary[asyncio.AbstractEventLoop, Counter[str]] = WeakKeyDictionary()


class LongPolls:
    """One watcher's share."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._held = 0
        self._all = _in_process.setdefault(asyncio.get_running_loop(), Counter())
        self._reading = asyncio.Semaphore(_READS_AT_ONCE)

    async def follow(
        self, history: History, closed: asyncio.Event
    ) -> AsyncGenerator[tuple[HistoryEvent, list[Event]], None]:
        """As `history.events(wait=True)`. Set `closed` on learning that the workflow has closed."""
        events, seen, length = history.events(wait=True), 0, 0
        while not self._has_room():
            if seen >= length:
                length = await self._until_longer(history, seen, closed)
                continue
            async with self._reading:  # The event is there, so this poll is answered at once.
                item = await anext(events)
            seen = item[0].event_id
            if item[0].HasField("workflow_execution_continued_as_new_event_attributes"):
                seen = length = 0
            yield item
            if history.closed_at is not None:
                return
        self._count(+1)
        try:
            async for item in events:
                yield item
        finally:
            self._count(-1)

    def _has_room(self) -> bool:
        return self._held < PER_WATCHER and self._all["held"] < PER_PROCESS

    def _count(self, change: int) -> None:
        self._held += change
        self._all["held"] += change

    async def _until_longer(self, history: History, seen: int, closed: asyncio.Event) -> int:
        """The history's length, once that is more than `seen` or a long poll is free."""
        handle = self._client.get_workflow_handle(history.run, run_id=history.execution)
        pause = _SHORTEST_PAUSE
        self._all["waiting"] += 1
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(
                        max(pause, self._all["waiting"] / _CHECKS_A_SECOND) if seen else 0
                    ):
                        await closed.wait()
                async with self._reading:
                    length = (await handle.describe()).history_length
                if length > seen or self._has_room():
                    return length
                pause = min(pause * 2, _LONGEST_PAUSE)
        finally:
            self._all["waiting"] -= 1
