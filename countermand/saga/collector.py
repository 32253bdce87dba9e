"""Fetches the ledgers of child delegations that have closed as Canceled.

Temporal's SDK hands a parent nothing with such a closing. A signal ahead of it would cost a
workflow task at either end, at every level of the tree. So the child leaves its ledger in its memo.
"""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy

from countermand.model import names, winddown
from countermand.model.entry import Entry
from countermand.model.messages import Notice
from countermand.saga import payloads
from countermand.saga.engine import failure_of

if TYPE_CHECKING:
    from countermand.saga.run import Run

_BATCH = 100
_LOCAL_BATCH = 20
_LOCAL_WAIT = timedelta(milliseconds=500)
"""A local activity holds back all else that its workflow task would send, a stop included."""

Waiting = list[tuple[Entry, Callable[[], object]]]


class Collector:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._waiting: Waiting = []

    def collect(self, child: Entry, then: Callable[[], object]) -> None:
        """Call `then` once the child's ledger is in ours, or is known to be lost."""
        # The child has stopped, so the grace running out meanwhile must not count against it.
        lease = workflow.time() + winddown.LEASE
        if child.stop_by is not None and child.stop_by < lease:
            self._run.ledger.change(child, lease=lease, overdue=False)
        if not self._waiting:
            self._run.urgent.append(self._send)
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
            self._run.tend(self._run.follow(quickly, partial(self._take, waiting)), [])
        return 500 * len(waiting)

    def _fetch(self, waiting: Waiting) -> None:
        fetching = self._run.control(
            names.COLLECT,
            _wanted(waiting),
            result_type=RawValue,
            start_to_close_timeout=timedelta(minutes=2),
            heartbeat_timeout=timedelta(seconds=3),
        )
        self._run.follow(fetching, partial(self._take, waiting))

    def _take(self, waiting: Waiting, fetched: asyncio.Future[Any]) -> None:
        if failure_of(fetched):
            self._fetch(waiting)
            return
        for notice in payloads.unpack(fetched.result()):
            self._run.take_notice(Notice.model_validate(notice))
        for _, then in waiting:
            then()


def _wanted(waiting: Waiting) -> dict[str, str | None]:
    return {child.key: child.run_id for child, _ in waiting}
