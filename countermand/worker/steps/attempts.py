"""Ends an attempt at its time-out, and a step's at a cancel. Reports one that nobody saw end.

Temporal only stops waiting for an attempt that times out. Left alone, it would go on working.
"""

import asyncio
import contextlib
import inspect
import time
from collections.abc import Callable, Sequence
from contextvars import copy_context
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.converter import PayloadConverter
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, CancelledError
from temporalio.service import RPCError
from temporalio.worker import (
    ActivityInboundInterceptor,
    ActivityOutboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
)

from countermand.client.history.attempts import find_pending, was_unseen
from countermand.client.rpc import is_gone
from countermand.model import limits, names
from countermand.model.calls import Report
from countermand.model.messages import StepHeader
from countermand.model.tracebacks import cut_cycle
from countermand.settings import store
from countermand.step import effects, threads
from countermand.step.context import undone_entry
from countermand.worker import takers
from countermand.worker._sdk import canceller, offer_cancel
from countermand.worker.registry import KnownCancel, LiveWork, step_name
from countermand.worker.state import WorkerState
from countermand.worker.steps import blocking
from countermand.worker.steps.effect_calls import EffectCalls, NoStep
from countermand.worker.steps.held_cancel import HeldCancel
from countermand.worker.steps.overruns import TIMED_OUT, Overrun, send
from countermand.worker.steps.reports import StepReports


class AttemptInterceptor(Interceptor):
    def __init__(self, client: Client, state: WorkerState, drain: timedelta) -> None:
        self._client = client
        self.state = state
        self._drain = drain

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Attempt(next, self._client, self.state, self._drain)


class _Heartbeats(ActivityOutboundInterceptor):
    def __init__(self, next: ActivityOutboundInterceptor, then: Callable[[], object]) -> None:
        super().__init__(next)
        self._then = then
        self.muted = False
        self.details: Sequence[Any] | None = None
        """Those of the latest heartbeat, if there has been one."""

    def heartbeat(self, *details: Any) -> None:
        if not self.muted:
            super().heartbeat(*details)
            self.details = details
            self._then()

    def beat_unready(self) -> None:
        """A cancel that this brings is held."""
        self.next.heartbeat()

    async def keep_beating(self) -> None:
        info = activity.info()
        while info.heartbeat_timeout:
            await asyncio.sleep(min(info.heartbeat_timeout.total_seconds() / 4, 2.5))
            self.heartbeat(*(info.heartbeat_details if self.details is None else self.details))


class _Attempt(ActivityInboundInterceptor):
    def __init__(
        self, next: ActivityInboundInterceptor, client: Client, state: WorkerState, drain: timedelta
    ) -> None:
        super().__init__(next)
        self._client = client
        self._state = state
        self._drain = drain
        self._held: HeldCancel | None = None
        self._interruptible = False
        self._live: LiveWork | None = None
        self._cancel: Callable[[], object] = lambda: None
        self._overrun: Overrun | None = None
        self._calls: EffectCalls | None = None
        self._stopped = False

    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        self._heartbeats = _Heartbeats(outbound, self._heartbeat)
        super().init(self._heartbeats)

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        effects.recorder.set(None if names.STEP in input.headers else NoStep(self._client))
        self._context = copy_context()
        info, is_step = activity.info(), names.STEP in input.headers
        if is_step or info.activity_type.startswith(names.PREFIX):
            # A worker may run the steps of a delegation that it does not have.
            store.note_delegations(self._client.data_converter, filter(None, [info.workflow_type]))
        if not is_step:
            return await super().execute_activity(input)
        header = PayloadConverter.default.from_payload(input.headers[names.STEP])
        step = StepHeader.model_validate(header)
        with self._state.witness.attempt_at(step.key, self._goes_on):
            return await self._if_it_counts(step, input)

    def _goes_on(self) -> bool:
        return self._overrun is not None and bool(self._overrun.threads or self._overrun.is_lost)

    async def _if_it_counts(self, step: StepHeader, input: ExecuteActivityInput) -> Any:
        info = activity.info()
        if not (step.has_undo or info.is_local):
            takers.note_own(self._state.name)
        if info.attempt > 1 and not step.has_undo:
            await self._report_last_attempt(step)
        is_late = time.time() > info.started_time.timestamp() + limits.ATTEMPT_SLACK
        if not info.is_local and (is_late or self._state.witness.has_called_ended(step.key)):
            await self._refuse_if_given_up()
        if info.is_local:
            return await self._step(step, input)
        with contextlib.closing(HeldCancel(self._is_ready, self._drain)) as self._held:
            offer_cancel(self.next, self._held.takes, if_closed=bool(step.max_silence))
            return await self._step(step, input)

    async def _step(self, step: StepHeader, input: ExecuteActivityInput) -> Any:
        info = activity.info()
        if step.is_undo:
            return await self._within_time(step, input)
        if step.lineage is None or info.is_local:
            return await self._attempt(step, input)
        self._cancel, self._interruptible = canceller(self.next), step.on_cancel == "interrupt"
        # A framework may heartbeat for a tool, which must not be cut off for that.
        wants_them = info.heartbeat_timeout and not step.max_silence
        self._heartbeats.muted = step.on_cancel == "wait" and not wants_them
        name = step_name(info.workflow_run_id or "", step.key)
        with self._state.registry.track(step.lineage, self._stop_if_cancelled, name) as self._live:
            try:
                if self._live.heard is not None:
                    raise _stopped(names.STOPPED if info.attempt > 1 else names.NOT_BEGUN)
                return await self._attempt(step, input)
            except (asyncio.CancelledError, CancelledError):
                # A worker that shuts down cancels its attempts too, and those are tried again.
                has_refused = self._calls and self._calls.has_refused
                if self._stopped or (has_refused and not _is_shutting_down()):
                    raise _stopped(names.STOPPED) from None
                raise
            finally:
                await asyncio.shield(self._bring_cancel(step, self._live.heard))

    async def _report_last_attempt(self, step: StepHeader) -> None:
        """Temporal keeps only the last failure, so this attempt's must not wipe out a time-out."""
        try:
            pending = find_pending(
                await describe_own_run(self._client), activity.info().activity_id
            )
            if pending is not None and was_unseen(pending.last_failure):
                await self._report_unseen(step)
        except RPCError as error:
            why = "the attempt before this one could not be accounted for"
            raise ApplicationError(why, type=names.OVERRAN) from error

    async def _refuse_if_given_up(self) -> None:
        """The worker may have been frozen since it took the attempt, or its clock may be fast."""
        info, run = activity.info(), await describe_own_run(self._client)
        pending = find_pending(run, info.activity_id)
        if run.close_time is not None or pending is None or pending.attempt != info.attempt:
            raise ApplicationError("Temporal had given this attempt up before it could begin")

    def _heartbeat(self) -> None:
        if self._overrun is not None:
            self._overrun.heartbeat()
        was_stopped = self._stopped
        self._stop_if_cancelled()
        if self._held is not None and self._stopped == was_stopped:  # One cancel at a time.
            self._held.release()

    def _heard_cancel(self) -> bool:
        return self._live is not None and self._live.heard is not None

    def _is_cancelled(self) -> bool:
        return self._heard_cancel() or self._context.copy().run(activity.is_cancelled)

    def _is_ready(self) -> bool:
        """An attempt that heartbeats is taken to be ready for a cancel, as in Temporal."""
        return self._interruptible or self._heartbeats.details is not None

    def _stop_if_cancelled(self) -> None:
        if self._calls is not None and self._heard_cancel():
            self._calls.interrupt()
        if self._is_ready() and self._heard_cancel() and not self._stopped:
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
        info, helpers = activity.info(), []
        if self._interruptible:
            helpers.append(asyncio.create_task(self._heartbeats.keep_beating()))

        try:
            with self._state.buffers.of(
                info.workflow_id or "", info.workflow_run_id or ""
            ) as buffer:
                buffer.learn(step.flushes, step.history_bytes)
                async with StepReports(self._client, step, buffer, self._is_cancelled).relayed():
                    return await self._within_time(step, input)
        finally:
            for helper in helpers:
                helper.cancel()

    async def _within_time(self, step: StepHeader, input: ExecuteActivityInput) -> Any:
        overrun = self._overrun = Overrun(self._client, step, self._state.name)
        async with (
            overrun.watched(),
            asyncio.timeout(step.timeout) as limit,
            overrun.showing_life(self._heartbeats.beat_unready, limit),
        ):
            try:
                with threads.tracked(overrun.threads):
                    result = await self._run(step, overrun, input)
            except asyncio.CancelledError:
                await threads.outlast(overrun.threads)
                if not limit.expired() and not overrun.is_timed_out():
                    raise
                raise ApplicationError(TIMED_OUT, type=names.TIMED_OUT) from None
            except Exception as error:
                cut_cycle(error)
                raise
        if limit.expired():
            raise ApplicationError(TIMED_OUT, type=names.TIMED_OUT)
        return result

    async def _run(self, step: StepHeader, overrun: Overrun, input: ExecuteActivityInput) -> Any:
        run = partial(self.next.execute_activity, input)
        if step.is_undo:
            undone_entry.set(step.key)
            return await run()
        info, served = activity.info(), self._state.activities
        calls = self._calls = EffectCalls(self._client, step, overrun, served, self._is_cancelled)
        effects.recorder.set(calls)
        if info.attempt > 1 or step.execution not in (None, info.workflow_run_id):
            described = None if effects.declared_here else await describe_own_run(self._client)
            if described is None or names.EFFECTS in described.raw_info.memo.fields:
                await calls.after_earlier_attempts()
        is_async = inspect.iscoroutinefunction(input.fn)
        return await (blocking.giving_way(run) if is_async and effects.any_is_sync() else run())

    async def _report_unseen(self, step: StepHeader) -> None:
        info, report = activity.info(), Report(key=step.key, unseen=True)
        report.workers = takers.before(info.workflow_run_id, info.activity_id, info.attempt) or []
        await send(self._client, info.workflow_id or "", names.REPORTS, [report.plain()])


def _is_shutting_down() -> bool:
    why = activity.cancellation_details()
    return why is not None and why.worker_shutdown


def _stopped(kind: str) -> ApplicationError:
    benign = ApplicationErrorCategory.BENIGN  # Or each would be logged with a traceback.
    return ApplicationError("its run was cancelled", type=kind, non_retryable=True, category=benign)


async def describe_own_run(client: Client) -> WorkflowExecutionDescription:
    info = activity.info()
    run = client.get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
    return await run.describe()
