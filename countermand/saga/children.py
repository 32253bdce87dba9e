"""What a child delegation tells its parent: its spend, its questions, and at last its ledger.

Temporal's SDK hands a parent nothing when a child closes as Canceled. A signal ahead of that would
cost a workflow task at either end, at every level of the tree. So a canceled child leaves its
ledger in its memo, and the parent fetches it.
"""

import asyncio
import contextlib
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import FailureError

from countermand.model import limits, names, winddown
from countermand.model.entry import ActionEntry, RunEntry
from countermand.model.ledger import Snapshot
from countermand.model.messages import Link, Notice
from countermand.model.outcome import is_asking, undo_values
from countermand.saga import payloads
from countermand.saga.scheduler import Scheduler, failure_of

_RENEW_EVERY = 5.0
_UNPACED = 100


class ParentLink:
    def __init__(self, scheduler: Scheduler, link: Link, parent: workflow.ParentInfo) -> None:
        self._scheduler = scheduler
        self._link = link
        self._parent = workflow.get_external_workflow_handle(
            parent.workflow_id, run_id=parent.run_id
        )
        self._said = Notice(key=link.key)
        self._lease: float | None = None
        self._count = 0
        self._busy = False
        self._awaited = False

    def update(self) -> None:
        """Say what has changed. One notice is in flight at a time, so they arrive in order."""
        if self._busy:
            return
        ledger = self._scheduler.ledger
        spent = ledger.spent(ledger.root, least=True) if self._link.metered else None
        notice = Notice(
            key=self._link.key,
            spend=spent if spent and spent.plain() else None,
            asking=is_asking(ledger),
            lease=self._lease,
        )
        if notice != self._said:
            self._said, self._busy = notice, True
            self._count += 1
            self._scheduler.follow(self._parent.signal(names.NOTICE, notice.plain()), self._sent)

    def _sent(self, _: object) -> None:
        def free() -> None:
            self._busy = False

        pause = limits.flush_interval(self._count) if self._count > _UNPACED else 0
        self._scheduler.at(workflow.time() + pause, free)

    def awaited_until(self, stop_by: float) -> None:
        """The parent stops waiting at `stop_by`, unless it hears that the undos are under way."""

        def renew() -> None:
            if self._scheduler.ledger.root.reason is not None:
                self._lease = workflow.time() + winddown.LEASE
            self._scheduler.at(workflow.time() + _RENEW_EVERY, renew)

        if not self._awaited:
            self._awaited = True
            self._scheduler.at(stop_by, renew)

    async def send(self, notice: Notice) -> None:
        # A parent that has closed reads the same from this run's history.
        with contextlib.suppress(FailureError):
            await self._parent.signal(names.NOTICE, notice.plain())

    def last_notice(self, snapshot: Snapshot) -> Notice:
        """The settled ledger, with only those values that the parent's undos may need."""
        ledger, entries = self._scheduler.ledger, []
        for entry in snapshot.entries:
            values: dict[str, object] = {"result": None}
            if isinstance(entry, ActionEntry):
                values["input"] = None
            adoptable = self._link.adopt and (self._link.contender or ledger.owns(entry))
            passes_on = entry.is_kept or (adoptable and entry.reason is None)
            if passes_on and isinstance(entry, ActionEntry) and entry.undo:
                values = undo_values(ledger, entry)
            entries.append(entry.model_copy(update=values))
        return Notice(key=self._link.key, ledger=snapshot.model_copy(update={"entries": entries}))


_BATCH = 100
_LOCAL_BATCH = 20
_LOCAL_WAIT = timedelta(milliseconds=500)
"""A local activity holds back all else that its workflow task would send, a stop included."""

Waiting = list[tuple[RunEntry, Callable[[], object]]]


class ChildLedgers:
    def __init__(self, scheduler: Scheduler, take_notice: Callable[[Notice], object]) -> None:
        self._scheduler = scheduler
        self._take_notice = take_notice
        self._waiting: Waiting = []

    def collect(self, child: RunEntry, then: Callable[[], object]) -> None:
        """Call `then` once the child's ledger is in ours, or is known to be lost."""
        # The child has stopped, so the grace running out meanwhile must not count against it.
        lease = workflow.time() + winddown.LEASE
        if child.stop_by is not None and child.stop_by < lease:
            self._scheduler.ledger.change(child, lease=lease, overdue=False)
        if not self._waiting:
            self._scheduler.urgent.append(self._send)
        self._waiting.append((child, then))

    def _send(self) -> int:
        waiting, self._waiting = self._waiting, []
        if len(waiting) > _LOCAL_BATCH:
            for start in range(0, len(waiting), _BATCH):
                self._fetch(waiting[start : start + _BATCH])
        else:
            quickly = workflow.start_local_activity(
                names.COLLECT,
                _wanted(waiting),
                result_type=RawValue,
                schedule_to_close_timeout=_LOCAL_WAIT,
                retry_policy=RetryPolicy(maximum_attempts=1),
            )
            self._scheduler.await_at_close(
                self._scheduler.follow(quickly, partial(self._take, waiting)), []
            )
        return 500 * len(waiting)

    def _fetch(self, waiting: Waiting) -> None:
        fetching = self._scheduler.control(
            names.COLLECT,
            _wanted(waiting),
            result_type=RawValue,
            start_to_close_timeout=timedelta(minutes=2),
            heartbeat_timeout=timedelta(seconds=3),
        )
        self._scheduler.follow(fetching, partial(self._take, waiting))

    def _take(self, waiting: Waiting, fetched: asyncio.Future[Any]) -> None:
        if failure_of(fetched):
            self._fetch(waiting)
            return
        for notice in payloads.unpack(fetched.result()):
            self._take_notice(Notice.model_validate(notice))
        for _, then in waiting:
            then()


def _wanted(waiting: Waiting) -> dict[str, str | None]:
    return {child.key: child.run_id for child, _ in waiting}
