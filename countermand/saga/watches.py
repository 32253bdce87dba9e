"""The activities by whose heartbeats a run knows that a batch of its tasks is still watched.

Each heartbeat costs an Action, and an activity's time-out cannot change. So as a watch ages, its
worker asks for a renewal: a new activity on that worker's own queue, with a longer time-out, which
takes the place of the last. The work itself goes on undisturbed (`worker/tasks/watches.py`).
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from countermand.model import names
from countermand.model.entry import TaskEntry
from countermand.model.messages import Renewal
from countermand.saga import payloads
from countermand.saga.scheduler import Scheduler

SILENCE = timedelta(seconds=15)
"""After so long, the worker of a watch that is young, or that a wind-down waits for, is lost."""
OPTIONS: dict[str, Any] = {
    "start_to_close_timeout": timedelta(days=3650),
    "retry_policy": RetryPolicy(maximum_attempts=1),
    "cancellation_type": workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
}


@dataclass(eq=False)
class _Watch:
    name: str
    entries: list[TaskEntry]
    ended: Callable[[BaseException | None], object]
    silence: timedelta
    pending: int = 1
    """How many of its activities have not ended."""


class Watches:
    def __init__(self, scheduler: Scheduler, take: Callable[[RawValue], None]) -> None:
        self._scheduler = scheduler
        self._take = take
        self._open: dict[str, _Watch] = {}
        self._slow: dict[_Watch, str] = {}
        """Those with a long time-out, and the queues of their workers."""
        workflow.set_signal_handler(names.RENEWAL, self._asked)

    def begin(
        self,
        name: str,
        entries: list[TaskEntry],
        ended: Callable[[BaseException | None], object],
        heartbeat_timeout: timedelta,
        **options: Any,
    ) -> asyncio.Future[Any]:
        """`ended` is called once, with the failure if there was one."""
        watch = self._open[name] = _Watch(name, entries, ended, heartbeat_timeout)
        return self._start(names.ATTEND, watch, heartbeat_timeout=heartbeat_timeout, **options)

    def hasten(self, is_awaited: Callable[[TaskEntry], bool]) -> None:
        """A wind-down must not wait long for a watcher that has died."""
        for watch, worker in list(self._slow.items()):
            if any(map(is_awaited, watch.entries)):
                del self._slow[watch]
                self._renew(watch, worker, watch.silence)

    def _asked(self, given: dict[str, Any]) -> None:
        self._scheduler.post(partial(self._slow_down, Renewal.model_validate(given)))

    def _slow_down(self, renewal: Renewal) -> None:
        if watch := self._open.get(renewal.watch):
            self._slow[watch] = renewal.worker
            self._renew(watch, renewal.worker, timedelta(seconds=renewal.silence))

    def _renew(self, watch: _Watch, worker: str, silence: timedelta) -> None:
        """It waits its turn, for Temporal limits the activities that a workflow has pending."""

        def send() -> int:
            if self._open.get(watch.name) is watch:
                watch.pending += 1
                self._start(
                    names.RENEW,
                    watch,
                    arg=watch.name,
                    summary="go on watching",
                    task_queue=worker,
                    schedule_to_start_timeout=SILENCE,
                    heartbeat_timeout=silence,
                )
            return 0

        self._scheduler.urgent.append(send)
        self._scheduler.wake()

    def _start(self, name: str, watch: _Watch, **options: Any) -> asyncio.Future[Any]:
        activity = self._scheduler.activity(
            name, partial(self._done, name, watch), **OPTIONS, **options
        )
        self._scheduler.await_at_close(activity, watch.entries)
        return activity

    def _done(self, name: str, watch: _Watch, future: asyncio.Future[Any]) -> None:
        """An activity with no result has left the watch to another."""
        watch.pending -= 1
        if (error := future.exception()) is None:
            if watch.pending and payloads.unpack(future.result()) is None:
                return
            self._take(future.result())
        if self._open.get(watch.name) is not watch:
            return
        del self._open[watch.name]
        self._slow.pop(watch, None)
        cause = error.cause if isinstance(error, ActivityError) else error
        # Only the first activity's failure can show that nothing was sent.
        watch.ended(cause if name == names.ATTEND or isinstance(cause, ApplicationError) else None)
