"""Keeps a batch's work going from one activity to the next, each with a slower heartbeat.

`saga/watches.py` has the run's side. The work is a task of this worker, which outlives the activity
that began it. The latest activity stands for it: that one heartbeats, and gives its result.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

from temporalio import activity
from temporalio.client import Client
from temporalio.service import RPCError

from countermand.model import names
from countermand.model.calls import Report
from countermand.model.messages import Renewal
from countermand.settings.converter import bypassing_store
from countermand.step.context import heartbeats
from countermand.worker.tasks import send_records

PACES = ((60.0, 100.0), (3600.0, 300.0))
"""Once an activity has lasted so many seconds, the next one may be silent for so many."""

Result = list[dict[str, Any]] | None


def next_pace() -> tuple[float, float] | None:
    """The one that follows the current activity's."""
    return next((pace for pace in PACES if pace[1] > _silence()), None)


def paced_heartbeats(details: Sequence[object] = ()) -> contextlib.AbstractContextManager[None]:
    """As few as the current activity's time-out allows, if it has one of the slow paces."""
    is_slow = any(_silence() == silence for _, silence in PACES)
    return heartbeats(details, every=0.8 * _silence() if is_slow else None)


def _silence() -> float:
    return (activity.info().heartbeat_timeout or timedelta()).total_seconds()


class Work(Protocol):
    async def run(self) -> list[Report]: ...

    def abandon(self, why: activity.ActivityCancellationDetails | None) -> None:
        """The run has closed or given the activity up, or it no longer wants a send made."""

    def leave(self) -> None:
        """The worker has no more time."""

    def result(self, reports: list[Report]) -> list[dict[str, Any]]:
        """Called in the activity that returns it."""


@dataclass
class _Watch:
    name: str
    work: Work
    task: asyncio.Task[list[Report]]
    renewed: asyncio.Future[None] | None = None
    """Tells the latest activity that another has taken its place."""


class Watches:
    def __init__(self, client: Client, own_queue: str) -> None:
        self._client = bypassing_store(client)
        self._own_queue = own_queue
        self._open: dict[tuple[str | None, str], _Watch] = {}

    async def run(self, name: str, work: Work) -> Result:
        key = activity.info().workflow_run_id, name
        watch = _Watch(name, work, asyncio.create_task(work.run()))
        if self._open.setdefault(key, watch) is watch:  # An answer may be handed to an open watch.
            watch.task.add_done_callback(lambda _: self._open.pop(key))
        return await self._stand_for(watch)

    @activity.defn(name=names.RENEW)
    async def renew(self, name: str) -> Result:
        watch = self._open.get((activity.info().workflow_run_id, name))
        return await self._stand_for(watch) if watch and not watch.task.done() else None

    async def drain(self, patience: timedelta) -> None:
        """As the worker stops, and while it still takes stops on its own queue."""
        if tasks := [watch.task for watch in self._open.values()]:
            await asyncio.wait(tasks, timeout=patience.total_seconds())
        for watch in list(self._open.values()):
            watch.work.leave()

    async def _stand_for(self, watch: _Watch) -> Result:
        if watch.renewed is not None:
            watch.renewed.set_result(None)
        renewed = watch.renewed = asyncio.get_running_loop().create_future()
        asking, cancels = asyncio.create_task(self._ask_for_renewal(watch.name)), 0
        ends: list[asyncio.Future[Any]] = [watch.task, renewed]
        with paced_heartbeats(send_records.DETAILS):
            while not any(end.done() for end in ends):
                try:
                    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                except asyncio.CancelledError:
                    # The details are those of the first cancel. Only a shutdown brings a second.
                    why, cancels = activity.cancellation_details(), cancels + 1
                    if cancels > 1 or (why and why.worker_shutdown):
                        watch.work.leave()
                    else:
                        watch.work.abandon(why)
        asking.cancel()
        return None if renewed.done() else watch.work.result(watch.task.result())

    async def _ask_for_renewal(self, name: str) -> None:
        if (pace := next_pace()) is None:
            return None
        info, (age, longer) = activity.info(), pace
        run = self._client.get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
        renewal = Renewal(watch=name, worker=self._own_queue, silence=longer)
        while True:
            await asyncio.sleep(age)
            if activity.is_worker_shutdown():
                return None
            with contextlib.suppress(RPCError):
                return await run.signal(names.RENEWAL, renewal.plain())
