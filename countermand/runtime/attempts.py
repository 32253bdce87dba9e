"""Ends a step's attempt at its time-out, and tells the run of one that nobody saw end.

Temporal only stops waiting for an attempt that times out. Left alone, it would go on working.
"""

import asyncio
import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from temporalio import activity
from temporalio.api.enums.v1 import TimeoutType
from temporalio.client import Client
from temporalio.converter import PayloadConverter
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from countermand.client import repairs
from countermand.client.rpc import follow_up_id, is_gone
from countermand.model import limits, names
from countermand.model.calls import Report
from countermand.model.messages import Execution, StepHeader

_TIMED_OUT = "activity StartToClose timeout"

_threads: ContextVar[set[asyncio.Future[Any]]] = ContextVar("countermand.threads")
"""What the current attempt has running in threads, which no cancel of its task can stop."""


class AttemptInterceptor(Interceptor):
    def __init__(self, client: Client) -> None:
        self._client = client

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Attempt(next, self._client)


class _Attempt(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, client: Client) -> None:
        super().__init__(next)
        self._client = client

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        if names.STEP not in input.headers:
            return await super().execute_activity(input)
        header = PayloadConverter.default.from_payload(input.headers[names.STEP])
        step, info = StepHeader.model_validate(header), activity.info()
        if step.has_undo:
            return await self._within(step.timeout, input)
        if info.attempt > 1 and await last_was_unseen(self._client, info.activity_id):
            await self._report_unseen(step)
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
