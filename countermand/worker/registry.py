"""A worker's live tasks and steps, by the runs above them, and the cancels that it has heard of."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client import cancels
from countermand.client.history.reader import History
from countermand.client.rpc import describe, is_gone
from countermand.model import recovery
from countermand.model.calls import AncestorCancel
from countermand.model.lineage import Ancestor, Lineage, RootRun
from countermand.model.values import Reason, Record

_REMEMBERED = 10_000
BULK_SECONDS = 600
"""By then a bulk cancel has long been recorded in each of its runs."""
_RETRY = 0.5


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


class Announcement(Record):
    """A cancel that Temporal has already recorded."""

    reason: Reason
    stop_by: float | None = None
    time: float


class Registry:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._live: defaultdict[str, dict[LiveWork, None]] = defaultdict(dict)
        """By the execution of each run whose cancel would reach it, and a step by its own name."""
        self._by_name: dict[str, str] = {}
        """The latest announcements, as JSON, which takes far less memory than a model."""
        self._of_trees: list[tuple[Callable[[RootRun], bool], Announcement]] = []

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

    def announce(self, cancel: Announcement, names: list[str]) -> None:
        """A cancel of the runs with these executions, or of the steps with these names."""
        for name in names:
            self._by_name.setdefault(name, cancel.model_dump_json())
        while len(self._by_name) > _REMEMBERED:
            del self._by_name[next(iter(self._by_name))]
        self._tell([work for name in names for work in self._live.get(name, ())])

    def announce_to_trees(self, cancel: Announcement, covers: Callable[[RootRun], bool]) -> None:
        self._of_trees = [
            each for each in (*self._of_trees, (covers, cancel)) if _is_fresh(each[1])
        ]
        self._tell([work for works in self._live.values() for work in works])

    async def ask_ancestors(self, work: LiveWork) -> None:
        """For a task that was another worker's, which may have heard more than this one."""
        for run in work.lineage.runs[:-1] if work.heard is None else ():
            while True:
                try:
                    cancel = await self._recorded_cancel(run)
                    if cancel and cancel.reason.code not in work.lineage.keep_on:
                        work.heard = _heard(run, cancel, is_own=False)
                        return
                    break
                except RPCError as error:
                    if is_gone(error):
                        break
                    await asyncio.sleep(_RETRY)

    async def _recorded_cancel(self, run: Ancestor) -> Announcement | None:
        described = await describe(self._client, run.run, run.execution)
        if described is None or await cancels.standing(described) != "already-canceling":
            return None
        history = await History(self._client, run.run, run.execution).read()
        root = history.ledger.root
        recovery.apply_unseen(history.ledger, [c for c in history.cancels if not c.child])
        if (reason := root.reason) is None or root.to_keep:
            return None
        return Announcement(reason=reason, stop_by=root.stop_by or None, time=time.time())

    def _tell(self, named: list[LiveWork]) -> None:
        for work in named:
            if work.heard is None and (heard := self._heard(work)):
                work.heard = heard
                work.on_cancel()

    def _heard(self, work: LiveWork) -> KnownCancel | None:
        lineage = work.lineage
        if work.step is not None and work.step in self._by_name:
            told = Announcement.model_validate_json(self._by_name[work.step])
            cancel = AncestorCancel(reason=told.reason, stop_by=told.time, time=told.time)
            return KnownCancel(cancel, is_bulk=False, is_own=True)
        for run in reversed(lineage.runs):
            if run.execution in self._by_name:
                told = Announcement.model_validate_json(self._by_name[run.execution])
                if told.reason.code not in lineage.keep_on:
                    return _heard(run, told, is_own=run is lineage.runs[-1])
        for covers, told in self._of_trees if lineage.reaches_root else ():
            if _is_fresh(told) and covers(lineage.root) and told.reason.code not in lineage.keep_on:
                return _heard(lineage.runs[0], told, is_own=False, is_bulk=True)
        return None


def step_name(execution: str, key: str) -> str:
    """A key alone would not do, for a run that is reset keeps the keys of its earlier steps."""
    return f"{execution}/{key}"


def _is_fresh(cancel: Announcement) -> bool:
    return cancel.time > time.time() - BULK_SECONDS


def _heard(run: Ancestor, told: Announcement, is_own: bool, is_bulk: bool = False) -> KnownCancel:
    stop_by = min(told.time + run.grace, told.stop_by or float("inf"))
    cancel = AncestorCancel(reason=told.reason, stop_by=stop_by, time=told.time)
    return KnownCancel(cancel, is_bulk, is_own)
