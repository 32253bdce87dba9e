"""The activity that sends a batch of tasks to their agents, answers them, and watches them."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from temporalio import activity
from temporalio.service import RPCError

from countermand.agents.base import Agent, KeepsSessions
from countermand.agents.secrets.scrubber import of_this_process
from countermand.model import names, winddown
from countermand.model.calls import ENDED, Call, Report
from countermand.model.errors import ConfigError, describe
from countermand.model.messages import Batch, Job
from countermand.worker.registry import KnownCancel, LiveWork
from countermand.worker.state import WorkerState
from countermand.worker.tasks.batch import traced
from countermand.worker.tasks.send_records import restore_message

_SLOW_PREPARATION = 0.5
"""A send that had to wait longer than this asks the workflow again, which may have cancelled."""
_SEND_WAIT = 300.0
"""How long a send's reply is awaited for the follow-up, once the run has closed."""
_CLOSED_CHECK = 10.0
_BULK_WAIT = 45.0

logger = logging.getLogger(__name__)


@dataclass
class _Progress:
    job: Job
    task: asyncio.Task[None] | None = None
    in_flight: bool = False
    """A send or an answer is out, and nobody else could learn what its reply says."""
    held: bool = False
    stopped: str | None = None
    """The task that has been stopped on word from the feed."""


class AttendActivity:
    def __init__(self, state: WorkerState) -> None:
        self._state = state

    @activity.defn(name=names.ATTEND)
    async def attend(self, given: dict[str, Any]) -> list[dict[str, Any]] | None:
        """Never ends as cancelled: the workflow takes that to mean that nothing was sent."""
        batch = Batch.model_validate(given)
        if batch.execution not in (None, activity.info().workflow_run_id):
            return []  # The run was reset, and this may have been sent. It looks the tasks up.
        return await self._state.watches.run(batch.jobs[0].name, AgentBatch(batch, self._state))


class AgentBatch:
    """The work of that activity, which may outlast it."""

    def __init__(self, batch: Batch, state: WorkerState) -> None:
        self._jobs = [_Progress(job) for job in batch.jobs]
        self._state = state
        self._batch = state.open(batch)
        self._buffer = self._batch.buffer
        self._lineage = batch.lineage
        self._live: LiveWork | None = None
        self._keep: Callable[[_Progress], bool] = lambda progress: True
        self._helpers: list[asyncio.Task[None]] = []
        self._abandoned = False

    async def run(self) -> list[Report]:
        with contextlib.closing(self._batch):
            with contextlib.ExitStack() as stack:
                if self._lineage is not None:
                    tracking = self._state.registry.track(self._lineage, self._stop_early)
                    self._live = stack.enter_context(tracking)
                await self._attend_all()
            return await self._batch.last_reports(read_back=False)

    def result(self, reports: list[Report]) -> list[dict[str, Any]]:
        return self._batch.as_result(reports)

    async def _attend_all(self) -> None:
        if not self._refuse_unknown_agents():
            for each in self._jobs:
                each.task = asyncio.create_task(self._attend(each))
        self._helpers.append(asyncio.create_task(self._leave_on_shutdown()))
        try:
            while tasks := self._unfinished():
                await asyncio.wait(tasks)
        finally:
            for helper in self._helpers:
                helper.cancel()

    # Leaving. None of it cancels a remote task: another worker picks up the watch.

    def abandon(self, why: activity.ActivityCancellationDetails | None) -> None:
        if self._unfinished():
            self._helpers.append(asyncio.create_task(self._leave_once_abandoned(why)))

    def leave(self) -> None:
        self._release(lambda each: False)

    def _unfinished(self) -> list[asyncio.Task[None]]:
        return [each.task for each in self._jobs if each.task and not each.task.done()]

    def _release(self, keep: Callable[[_Progress], bool]) -> None:
        self._keep = keep
        for each in self._jobs:
            if each.task and not each.task.cancelling() and not keep(each):
                each.task.cancel()

    async def _leave_on_shutdown(self) -> None:
        await activity.wait_for_worker_shutdown()
        if not self._abandoned:
            self._release(lambda each: each.in_flight or each.held)

    async def _leave_once_abandoned(self, why: activity.ActivityCancellationDetails | None) -> None:
        if why and why.cancel_requested and not why.not_found:
            # That was meant for a send still in the queue. No second notice will come.
            info = activity.info()
            run = activity.client().get_workflow_handle(
                info.workflow_id or "", run_id=info.workflow_run_id
            )
            while not self._buffer.closed:
                await asyncio.sleep(_CLOSED_CHECK)
                with contextlib.suppress(Exception):
                    self._buffer.closed = (await run.describe()).close_time is not None
        self._abandoned = self._batch.may_have_closed = True
        self._release(lambda each: each.in_flight)
        await asyncio.sleep(_SEND_WAIT)
        self._release(lambda each: False)

    # The jobs.

    def _refuse_unknown_agents(self) -> bool:
        """A misspelt name should fail before its siblings have been sent."""
        refusals = {}
        for each in self._jobs:
            try:
                self._batch.agent(each.job.call.agent)
            except ConfigError as error:
                refusals[each.job.call.key] = Report(state="unsent", detail=str(error))
        if not refusals or any(each.job.action != "start" for each in self._jobs):
            return False
        for each in self._jobs:
            later = Report(state="unsent", retry_in=0)
            self._batch.report(each.job, None, refusals.get(each.job.call.key, later))
        return True

    async def _attend(self, progress: _Progress) -> None:
        job, agent = progress.job, None
        try:
            agent = self._batch.agent(job.call.agent)
            if job.action == "start" and (unsent := await self._prepare(progress, agent)):
                await self._bring_cancel(progress, unsent)
                self._batch.report(job, agent, unsent)
                return
            progress.in_flight = job.action != "watch"
            self._keep_session(agent, job.call)
            await self._relay(progress, agent)
        except Exception as error:
            scrub = agent.scrubber if agent else of_this_process
            if not isinstance(error, ConfigError):
                trace = "".join(traceback.format_exception(error))
                logger.error("an adapter failed: %s", scrub.diagnostic(trace))
            sent = job.action != "start" or progress.in_flight or self._batch.ids[job.call.key].task
            why = scrub.describe(error)
            report = Report(fault=why) if sent else Report(state="unsent", detail=why)
            self._batch.report(job, agent, report)

    def _keep_session(self, agent: Agent, call: Call) -> None:
        if call.session is None or call.session_use != "open":
            return
        if isinstance(agent, KeepsSessions) and agent.keeps_sessions_for is not None:
            held = self._state.agents.acting_for(self._batch.identity)
            self._state.sessions.keep(agent, call.session, self._batch.run, held)

    async def _prepare(self, progress: _Progress, agent: Agent) -> Report | None:
        try:
            if progress.job.call.resent:
                await restore_message(progress.job.call)
            began = time.monotonic()
            unsent = await self._refusal(progress) or await agent.prepare()
            slow = time.monotonic() - began > _SLOW_PREPARATION
            later = (
                unsent or slow or not await self._batch.records.may_send() or self._heard(progress)
            )
        except asyncio.CancelledError:
            return Report(state="unsent", retry_in=0)
        if unsent is not None and unsent.retry_in == 0:
            unsent.retry_in = 0.1  # To the workflow, 0 means that this was no attempt.
        return unsent or (Report(state="unsent", retry_in=0) if later else None)

    async def _refusal(self, progress: _Progress) -> Report | None:
        for each in self._state.hooks:
            try:
                agent = progress.job.call.agent
                if self._lineage and (why := await each.refuse_send(self._lineage.root, agent)):
                    return Report(state="unsent", detail=why)
            except RPCError as error:
                return Report(state="unsent", detail=describe(error), retry_in=1)
        return None

    async def _relay(self, progress: _Progress, agent: Agent) -> None:
        job = progress.job
        if job.action != "start" and await self._batch.report_if_never_sent(job, agent):
            return
        with traced(job):
            async with contextlib.aclosing(getattr(agent, job.action)(job.call)) as reports:
                async for report in reports:
                    if report.state == "unsent" and report.retry_in == 0:
                        report.retry_in = 0.1
                    named = report.task_id is not None or report.state is not None
                    answering = progress.job.action == "answer"
                    progress.in_flight &= not (report.placed if answering else named)
                    progress.held |= report.held
                    if is_last := report.state in (*ENDED, "unsent", "resend") or report.fault:
                        await self._bring_cancel(progress, report)
                    self._batch.report(job, agent, report)
                    if not is_last:
                        self._stop_one_early(progress)
                    if not self._keep(progress):
                        return

    # Cancels that the worker hears of before the run does.

    def _heard(self, progress: _Progress) -> KnownCancel | None:
        stoppable = progress.job.call.on_cancel == "cancel"
        return self._live.heard if self._live and stoppable else None

    def _stop_early(self) -> None:
        for each in self._jobs:
            if each.task and not each.task.done():
                self._stop_one_early(each)

    def _stop_one_early(self, progress: _Progress) -> None:
        call, heard = progress.job.call, self._heard(progress)
        ids = self._batch.ids[call.key]
        if heard is None or ids.task in (None, progress.stopped):
            return
        progress.stopped, cancel = ids.task, heard.cancel
        stop = call.model_copy(update={"parts": [], "trace": {}})
        stop.task_id, stop.context_id = ids.task, ids.context
        stop.reason, stop.stop_by = cancel.reason, cancel.stop_by
        stop.unplaced &= progress.in_flight
        seconds = max(cancel.stop_by - cancel.time, winddown.LEAST_GRACE)
        self._state.early_stops.begin(self._batch.agent(call.agent), stop, seconds)

    async def _bring_cancel(self, progress: _Progress, report: Report) -> None:
        """The run must hear of a task's end together with the cancel that may have caused it.

        It would otherwise take the end for a failure and start a fallback, or take work that was
        cut short for a success and commit.
        """
        if self._live is None or progress.job.call.on_cancel != "cancel":
            return
        if progress.job.action != "start":
            await self._state.registry.ask_ancestors(self._live)
        if (heard := self._live.heard) is None:
            return
        if heard.is_bulk and progress.stopped:
            # The bulk cancel comes to its runs a few at a time, so as not to flood Temporal.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._buffer.stopping.wait(), _BULK_WAIT)
        report.caught, report.root_cancel = True, None if heard.is_own else heard.cancel
