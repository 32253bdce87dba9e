"""A worker's live tasks and steps, by the runs above them, and the cancels that it has heard of."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.addons.bulk.rules import BulkCancel
from countermand.addons.feed.client import FeedReader
from countermand.addons.feed.rules import FeedEntry
from countermand.client import cancels
from countermand.client.history.reader import History
from countermand.client.rpc import describe, is_gone
from countermand.model import errors
from countermand.model.calls import AncestorCancel
from countermand.model.lineage import Ancestor, Lineage, RootRun

_REMEMBERED = 10_000
_BULK_SECONDS = 600
"""By then a bulk cancel has long been recorded in each of its runs."""
_RETRY = 0.5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class KnownCancel:
    """A cancel that is sure to reach some work."""

    cancel: AncestorCancel
    is_bulk: bool
    is_own: bool
    """It is in the history of the work's own run, which will see it before any later news."""


@dataclass(eq=False)
class LiveWork:
    lineage: Lineage
    on_cancel: Callable[[], object]
    step: str | None = None
    """The name by which an entry for some of a run's steps knows it."""
    heard: KnownCancel | None = None


class Registry:
    def __init__(self, client: Client, task_queue: str) -> None:
        self._client = client
        self._feed = FeedReader(client, task_queue)
        self._live: defaultdict[str, dict[LiveWork, None]] = defaultdict(dict)
        """By the execution of each run whose cancel would reach it, and a step by its own name."""
        self._entries: dict[str, tuple[str, float]] = {}
        """The latest ones and their times, as JSON, which takes far less memory than a model."""
        self._bulk: list[BulkCancel] = []

    @contextlib.contextmanager
    def track(
        self, lineage: Lineage, on_cancel: Callable[[], object], step: str | None = None
    ) -> Iterator[LiveWork]:
        """`on_cancel` is called once, if a cancel comes. An earlier one is in `heard` already."""
        work = LiveWork(lineage, on_cancel, step)
        work.heard = self._heard(work)
        names = [run.execution for run in lineage.runs] + ([step] if step else [])
        for name in names:
            self._live[name][work] = None
        try:
            yield work
        finally:
            for name in names:
                del self._live[name][work]
                if not self._live[name]:
                    del self._live[name]

    def bulk_cancel_of(self, root: RootRun) -> BulkCancel | None:
        since = time.time() - _BULK_SECONDS
        return next((each for each in self._bulk if each.time > since and each.covers(root)), None)

    async def read_feed(self, wait: bool) -> None:
        try:
            async for entry, written in self._feed.read(wait):
                self._take(entry, written)
        except Exception as error:
            fields = {"error": errors.describe(error)}
            logger.debug("the feed cannot be read", extra={"fields": fields})
            await asyncio.sleep(_RETRY)

    async def follow_feed(self) -> None:
        while True:
            await self.read_feed(wait=True)

    async def ask_ancestors(self, work: LiveWork) -> None:
        """For a task that was another worker's, which may have heard more than this one."""
        for run in work.lineage.runs[:-1] if work.heard is None else ():
            while True:
                try:
                    if entry := await self._recorded_cancel(run):
                        work.heard = _heard(work.lineage, run, entry, time.time())
                        return
                    break
                except RPCError as error:
                    if is_gone(error):
                        break
                    await asyncio.sleep(_RETRY)

    async def _recorded_cancel(self, run: Ancestor) -> FeedEntry | None:
        described = await describe(self._client, run.run, run.execution)
        if described is None or await cancels.standing(described) != "already-canceling":
            return None
        history = await History(self._client, run.run, run.execution).read()
        root, unseen = history.ledger.root, (c.reason for c in history.cancels if not c.child)
        reason = root.reason or next(unseen, None)
        return FeedEntry(reason=reason, stop_by=root.stop_by) if reason else None

    def _take(self, entry: FeedEntry, written: float) -> None:
        named = []
        if entry.bulk is not None:
            since = time.time() - _BULK_SECONDS
            self._bulk = [
                each
                for each in (*self._bulk, BulkCancel.model_validate(entry.bulk))
                if each.time > since
            ]
            named = [work for works in self._live.values() for work in works]
        elif entry.execution is not None:
            kept = entry.model_dump_json(include={"reason", "stop_by"}), written
            steps = [step_name(entry.execution, key) for key in entry.steps]
            for name in steps or [entry.execution]:
                self._entries.setdefault(name, kept)
                named += self._live.get(name, ())
            while len(self._entries) > _REMEMBERED:
                del self._entries[next(iter(self._entries))]
        for work in named:
            if work.heard is None and (heard := self._heard(work)):
                work.heard = heard
                work.on_cancel()

    def _heard(self, work: LiveWork) -> KnownCancel | None:
        lineage = work.lineage
        if work.step is not None and work.step in self._entries:
            entry, written = self._entry(work.step)
            cancel = AncestorCancel(reason=entry.reason, stop_by=written, time=written)
            return KnownCancel(cancel, is_bulk=False, is_own=True)
        for run in reversed(lineage.runs):
            if run.execution in self._entries:
                return _heard(lineage, run, *self._entry(run.execution))
        if lineage.reaches_root and (bulk := self.bulk_cancel_of(lineage.root)):
            entry = FeedEntry(reason=bulk.reason, bulk=bulk.plain())
            return _heard(lineage, lineage.runs[0], entry, bulk.time)
        return None

    def _entry(self, name: str) -> tuple[FeedEntry, float]:
        text, written = self._entries[name]
        return FeedEntry.model_validate_json(text), written


def step_name(execution: str, key: str) -> str:
    """A key alone would not do, for a run that is reset keeps the keys of its earlier steps."""
    return f"{execution}/{key}"


def _heard(lineage: Lineage, run: Ancestor, entry: FeedEntry, written: float) -> KnownCancel:
    stop_by = min(written + run.grace, entry.stop_by or float("inf"))
    cancel = AncestorCancel(reason=entry.reason, stop_by=stop_by, time=written)
    is_bulk = entry.bulk is not None
    return KnownCancel(cancel, is_bulk, is_own=run is lineage.runs[-1] and not is_bulk)
