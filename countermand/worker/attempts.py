"""Ends a step's attempt at its time-out, and tells the run of one that nobody saw end.

Temporal only stops waiting for an attempt that times out. Left alone, it would go on working.
"""

import asyncio
import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.api.enums.v1 import TimeoutType
from temporalio.client import Client
from temporalio.converter import PayloadConverter
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, CancelledError
from temporalio.service import RPCError
from temporalio.worker import (
    ActivityInboundInterceptor,
    ActivityOutboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
)

from countermand.client import repairs
from countermand.client.rpc import follow_up_id, is_gone
from countermand.model import limits, names
from countermand.model.calls import Report
from countermand.model.messages import Execution, StepHeader
from countermand.worker.registry import KnownCancel, LiveWork, Registry
from countermand.worker.state import WorkerState

_TIMED_OUT = "activity StartToClose timeout"

_threads: ContextVar[set[asyncio.Future[Any]]] = ContextVar("countermand.threads")
"""What the current attempt has running in threads, which no cancel of its task can stop."""


class AttemptInterceptor(Interceptor):
    def __init__(self, client: Client, state: WorkerState) -> None:
        self._client = client
        self.state = state

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Attempt(next, self._client, self.state.registry)


class _Heartbeats(ActivityOutboundInterceptor):
    def __init__(self, next: ActivityOutboundInterceptor, attempt: "_Attempt") -> None:
        super().__init__(next)
        self._attempt = attempt

    def heartbeat(self, *details: Any) -> None:
        super().heartbeat(*details)
        self._attempt.heartbeats = True
        self._attempt.stop_if_cancelled()


class _Attempt(ActivityInboundInterceptor):
    def __init__(
        self, next: ActivityInboundInterceptor, client: Client, registry: Registry
    ) -> None:
        super().__init__(next)
        self._client = client
        self._registry = registry
        self.heartbeats = False
        """An attempt that does is taken to be ready for a cancel, as in Temporal."""
        self._live: LiveWork | None = None
        self._cancel: Callable[[], object] = lambda: None
        self._stopped = False

    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        super().init(_Heartbeats(outbound, self))

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        if names.STEP not in input.headers:
            return await super().execute_activity(input)
        header = PayloadConverter.default.from_payload(input.headers[names.STEP])
        step, info = StepHeader.model_validate(header), activity.info()
        is_retry = info.attempt > 1
        if not step.has_undo and is_retry and await last_was_unseen(self._client, info.activity_id):
            await self._report_unseen(step)
        if step.lineage is None or info.is_local:
            return await self._attempt(step, input)
        self._cancel = canceller(self.next)
        with self._registry.track(step.lineage, self.stop_if_cancelled) as self._live:
            try:
                if self._live.heard is not None:
                    raise _stopped(names.STOPPED if is_retry else names.NOT_BEGUN)
                return await self._attempt(step, input)
            except (asyncio.CancelledError, CancelledError):
                if self._stopped:
                    raise _stopped(names.STOPPED) from None
                raise
            finally:
                await asyncio.shield(self._bring_cancel(step, self._live.heard))

    def stop_if_cancelled(self) -> None:
        if self._live and self._live.heard and self.heartbeats and not self._stopped:
            self._stopped = True
            self._cancel()

    async def _bring_cancel(self, step: StepHeader, heard: KnownCancel | None) -> None:
        """Ahead of the attempt's end, so that no fallback or commit follows from that."""
        if heard is not None and not heard.is_own:
            info, report = activity.info(), Report(key=step.key, root_cancel=heard.cancel)
            run = self._client.get_workflow_handle(info.workflow_id or "")
            try:
                await run.signal(names.REPORTS, [report.plain()])
            except RPCError as error:
                if not is_gone(error):
                    raise

    async def _attempt(self, step: StepHeader, input: ExecuteActivityInput) -> Any:
        if step.has_undo:
            return await self._within(step.timeout, input)
        overrun = asyncio.create_task(self._report_overrun(step))
        try:
            return await self._within(step.timeout, input)
        finally:
            overrun.cancel()

    async def _within(self, timeout: float | None, input: ExecuteActivityInput) -> Any:
        _track_threads(asyncio.get_running_loop())
        threads: set[asyncio.Future[Any]] = set()
        _threads.set(threads)
        ended = False
        async with asyncio.timeout(timeout) as limit:
            try:
                result = await super().execute_activity(input)
            except asyncio.CancelledError:
                ended = not threads
                while threads:
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.wait(threads)
                if not limit.expired():
                    raise
        if limit.expired():
            raise ApplicationError(_TIMED_OUT, type=names.TIMED_OUT if ended else names.OVERRAN)
        return result

    async def _report_overrun(self, step: StepHeader) -> None:
        """An open run would learn of it from Temporal. A follow-up has no other way."""
        if step.timeout is not None:
            await asyncio.sleep(step.timeout + limits.ATTEMPT_SLACK / 2)
            with contextlib.suppress(RPCError):
                await self._report_unseen(step)

    async def _report_unseen(self, step: StepHeader) -> None:
        client, info = self._client, activity.info()
        run = Execution(run=info.workflow_id or "", execution=info.workflow_run_id or "")
        reports = [Report(key=step.key, unseen=True).plain()]
        try:
            await client.get_workflow_handle(run.run).signal(names.REPORTS, reports)
        except RPCError as error:
            if not is_gone(error):
                raise
            await repairs.follow_up(client, run, step.task_queue)
            follow_up = await follow_up_id(client, run.run, run.execution)
            await client.get_workflow_handle(follow_up).signal(names.REPORTS, reports)


def _stopped(kind: str) -> ApplicationError:
    benign = ApplicationErrorCategory.BENIGN  # Or each would be logged with a traceback.
    return ApplicationError("its run was cancelled", type=kind, non_retryable=True, category=benign)


def canceller(inbound: Any) -> Callable[[], None]:
    """Cancels the current activity as the SDK would, in a thread too. It has no public way."""
    while hasattr(inbound, "next"):
        inbound = inbound.next
    running, loop = inbound._running_activity, asyncio.get_running_loop()

    def cancel() -> None:
        holder = running.cancellation_details
        holder.details = holder.details or activity.ActivityCancellationDetails(
            cancel_requested=True
        )
        loop.call_soon(partial(running.cancel, cancelled_by_request=running.cancelled_by_request))

    return cancel


async def last_was_unseen(client: Client, activity_id: str) -> bool:
    """Whether the last failed attempt at an activity of this one's run may be working still."""
    info = activity.info()
    run = client.get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
    return any(
        pending.last_failure.timeout_failure_info.timeout_type
        in (TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE, TimeoutType.TIMEOUT_TYPE_HEARTBEAT)
        or pending.last_failure.application_failure_info.type == names.OVERRAN
        for pending in (await run.describe()).raw_description.pending_activities
        if pending.activity_id == activity_id
    )


def _track_threads(loop: asyncio.AbstractEventLoop) -> None:
    """A synchronous activity and `asyncio.to_thread` both go through this method of the loop."""
    run_in_executor: Callable[..., asyncio.Future[Any]] = loop.run_in_executor
    if "run_in_executor" in vars(loop):
        return

    def tracked(*arguments: Any) -> asyncio.Future[Any]:
        thread = run_in_executor(*arguments)
        if (threads := _threads.get(None)) is None:
            return thread
        threads.add(thread)
        thread.add_done_callback(threads.discard)
        return asyncio.shield(thread)

    vars(loop)["run_in_executor"] = tracked
