"""A worker follows the feed, and stops the work of its own that an entry is about."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from countermand.addons.feed.client import FeedReader
from countermand.addons.feed.rules import FeedEntry
from countermand.addons.feed.workflow import FeedWriter
from countermand.model.errors import describe
from countermand.worker.registry import Announcement, step_name
from countermand.worker.state import WorkerHooks, WorkerState

_RETRY = 0.5

logger = logging.getLogger(__name__)


class FeedFollower(WorkerHooks):
    run_hooks = (FeedWriter,)

    def __init__(self, state: WorkerState) -> None:
        super().__init__(state)
        self._reader = FeedReader(state.client, state.task_queue)
        self.on_bulk: Callable[[dict[str, Any]], object] = lambda _: None

    async def catch_up(self) -> None:
        await self._read(wait=False)

    async def keep_current(self) -> None:
        while True:
            await self._read(wait=True)

    async def _read(self, wait: bool) -> None:
        try:
            async for entry, written in self._reader.read(wait):
                self._take(entry, written)
        except Exception as error:
            logger.debug("the feed cannot be read", extra={"fields": {"error": describe(error)}})
            await asyncio.sleep(_RETRY)

    def _take(self, entry: FeedEntry, written: float) -> None:
        if entry.bulk is not None:
            self.on_bulk(entry.bulk)
        elif entry.execution is not None:
            steps = [step_name(entry.execution, key) for key in entry.steps]
            cancel = Announcement(reason=entry.reason, stop_by=entry.stop_by, time=written)
            self.state.registry.announce(cancel, steps or [entry.execution])
