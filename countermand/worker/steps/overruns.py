"""Tells a run of an attempt that is still running when its time is up, and later of its end.

A worker cannot end a thread, or code that ignores a cancel. But it knows of them, and Temporal
does not: it would start a retry, or the undo, as though the attempt were over.
"""

import asyncio
import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError, AsyncActivityHandle, Client
from temporalio.converter import ActivitySerializationContext
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from countermand.client import rpc
from countermand.client.repairs import orders
from countermand.model import limits, names
from countermand.model.calls import Report
from countermand.model.errors import Unavailable, describe
from countermand.model.messages import Execution, StepHeader
from countermand.model.unseen import WorkerName
from countermand.step.threads import Threads

TIMED_OUT = "activity StartToClose timeout"
_LEEWAY = limits.ATTEMPT_SLACK / 2
"""How long an attempt has to end, once it has been cancelled or has returned."""
_BLOCKED = 0.25

logger = logging.getLogger(__name__)

_watched: set["Overrun"] = set()
_tasks: set[asyncio.Task[None]] = set()


class Overrun:
    """Watches the current attempt."""

    def __init__(self, client: Client, step: StepHeader, worker: WorkerName) -> None:
        info = activity.info()
        self.threads: Threads = set()
        """What the attempt has running in threads, which no cancel of its task can stop."""
        self.is_lost = False
        """It has left something running whose end this worker will not see."""
        self._client, self._step, self._info = client, step, info
        self._worker = worker
        self._handle = _handle_of_activity(client)
        self._began = self._beat = time.monotonic()
        self._is_told = False

    def heartbeat(self) -> None:
        self._beat = time.monotonic()

    @contextlib.asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """The run has heard of anything that goes on, before it learns of the attempt's end."""
        _watch_from_a_thread()
        _watched.add(self)
        watching = asyncio.create_task(self._watch())
        try:
            yield
        except ApplicationError as error:
            self.is_lost = error.type == names.OVERRAN
            raise
        finally:
            _watched.discard(self)
            watching.cancel()
            is_late = self._step.has_undo and time.monotonic() > self._due()
            if self.is_lost or is_late or self._is_told or self.threads:
                ending = _in_background(self._report_end(is_late))
                while not ending.done():
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.wait([ending])

    @contextlib.asynccontextmanager
    async def showing_life(
        self, beat: Callable[[], None], limit: asyncio.Timeout
    ) -> AsyncIterator[None]:
        """If Temporal is out of reach, the attempt ends before the run can take it for dead."""
        silence = self._step.max_silence
        task = asyncio.create_task(self._show_life(silence, beat, limit)) if silence else None
        try:
            yield
        finally:
            if task is not None:
                task.cancel()

    async def _show_life(
        self, silence: float, beat: Callable[[], None], limit: asyncio.Timeout
    ) -> None:
        pause = silence / 4
        while (left := self._beat + silence - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await asyncio.sleep(pause)
                    sent = time.monotonic()
                    beat()  # The SDK has a timer of its own, and says nothing of what arrives.
                    is_heard = await self._is_heard()
                    if is_heard and time.monotonic() < self._beat + silence:
                        self._beat = sent
                    pause = silence / 4 if is_heard else min(silence / 4, 1)
        if not limit.expired():
            limit.reschedule(asyncio.get_running_loop().time())

    async def _is_heard(self) -> bool:
        """An attempt that is cancelled, or whose run has closed, still has its time to finish."""
        try:
            with contextlib.suppress(AsyncActivityCancelledError):
                await self._handle.heartbeat()
        except RPCError as error:
            return rpc.is_gone(error)
        return True

    def is_timed_out(self) -> bool:
        return time.monotonic() >= min(self._due(), self._own_time_out() - _LEEWAY)

    def is_over(self) -> bool:
        return self not in _watched or self.is_timed_out()

    def is_overlooked(self) -> bool:
        return not self._is_told and time.monotonic() > self._due() + _BLOCKED

    async def give_up(self) -> None:
        """Failing the attempt ahead of Temporal's time-out keeps that for attempts nobody sees."""
        self._is_told = True
        await self._report(has_ended=False)
        if self._info.is_local or time.monotonic() < self._own_time_out():
            return
        is_undo = self._step.is_undo
        kind = names.STILL_RUNNING if is_undo else names.TIMED_OUT
        with contextlib.suppress(RPCError):
            await self._handle.fail(ApplicationError(TIMED_OUT, type=kind, non_retryable=is_undo))

    def _own_time_out(self) -> float:
        cut_off = self._beat + (self._step.max_silence or math.inf)
        return min(self._began + (self._step.timeout or math.inf), cut_off) + _LEEWAY

    def _due(self) -> float:
        """The first of its time-outs."""
        info = self._info
        waited = (info.started_time - info.scheduled_time).total_seconds()
        timeouts = (
            (self._began, info.start_to_close_timeout),
            (self._began - waited, info.schedule_to_close_timeout),
            (self._beat, info.heartbeat_timeout),
        )
        times = [since + timeout.total_seconds() for since, timeout in timeouts if timeout]
        return min([self._own_time_out(), *times])

    async def _watch(self) -> None:
        while (left := self._due() - time.monotonic()) > 0:
            await asyncio.sleep(min(left, 3600))
        await self.give_up()

    async def _report_end(self, is_late: bool) -> None:
        if self.threads:
            await asyncio.wait(self.threads, timeout=_LEEWAY)
        if self.is_lost:
            await self._report(has_ended=False, ends_with_worker=False)
        elif self.threads:
            await self._report(has_ended=False)
            _in_background(self._outlast_threads())
        elif is_late or self._is_told:
            await self._report(has_ended=True)

    async def _outlast_threads(self) -> None:
        while self.threads:
            await asyncio.wait(self.threads)
        await self._report(has_ended=True)

    async def _report(self, has_ended: bool, ends_with_worker: bool = True) -> None:
        info = self._info
        kind = names.UNDO_ATTEMPT if self._step.is_undo else ""
        attempt = f"{kind}{info.workflow_run_id}/{info.scheduled_time.timestamp()}/{info.attempt}"
        attempt = self._worker.added_to(attempt) if ends_with_worker else attempt
        report = Report(key=self._step.key, overruns={attempt: has_ended})
        await send_late(self._client, info.workflow_id or "", names.REPORTS, [report.plain()])


async def send_late(client: Client, run: str, signal: str, argument: object) -> None:
    """Like `send`, but for however long it takes."""
    while True:
        try:
            return await send(client, run, signal, argument)
        except (RPCError, Unavailable) as error:
            fields = {"run": run, "error": describe(error)}
            logger.warning("an attempt's news was not delivered yet", extra={"fields": fields})
            await asyncio.sleep(1)


async def send(client: Client, run: str, signal: str, argument: object) -> None:
    """Signal the run, or once it has closed, its follow-up."""
    try:
        await client.get_workflow_handle(run).signal(signal, argument)
    except RPCError as error:
        if not rpc.is_gone(error):
            raise
        if (closed := await rpc.describe(client, run)) is not None:
            last = Execution(run=run, execution=closed.run_id)
            await orders.follow_up(client, last, closed.task_queue, signal=(signal, argument))


def _in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    _tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(_tasks.discard)
    return task


@functools.cache
def _watch_from_a_thread() -> None:
    """An async step that blocks holds up its event loop, while other workers go on without it."""

    async def watch() -> None:
        while True:
            await asyncio.sleep(_BLOCKED)
            for each in filter(Overrun.is_overlooked, _watched.copy()):
                _in_background(each.give_up())

    threading.Thread(target=lambda: asyncio.run(watch()), name="overruns", daemon=True).start()


def _handle_of_activity(client: Client) -> AsyncActivityHandle:
    info = activity.info()
    context = ActivitySerializationContext(
        namespace=info.namespace,
        activity_id=info.activity_id,
        activity_type=info.activity_type,
        activity_task_queue=info.task_queue,
        workflow_id=info.workflow_id,
        workflow_type=info.workflow_type,
        is_local=False,
    )
    return client.get_async_activity_handle(task_token=info.task_token).with_context(context)
