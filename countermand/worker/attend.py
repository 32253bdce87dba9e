"""One activity's work with agents: a batch of sends, watches, answers or stops, side by side."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.service import RPCError

from countermand.agents.base import Agent
from countermand.agents.secrets.scrubber import of_this_process
from countermand.model import winddown
from countermand.model.calls import ENDED, Call, Report
from countermand.model.errors import ConfigError, describe
from countermand.model.messages import Batch, Job
from countermand.worker.blocks import KnownBlocks
from countermand.worker.early_stops import EarlyStops
from countermand.worker.registry import KnownCancel, LiveWork, Registry
from countermand.worker.reports import PROMPTLY, ReportBuffer
from countermand.worker.tasks.send_records import SendRecords
from countermand.worker.tracing import traced

_SLOW_PREPARATION = 0.5
"""A send that had to wait longer than this asks the workflow again, which may have cancelled."""
_STOP_NEWS, _STOP_NEWS_A_TASK = 0.25, 0.002
"""Most stops are over sooner, and then the activity's result says all."""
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
    task_id: str | None = None
    context_id: str | None = None
    stopped: str | None = None
    """The task that has been stopped on word from the feed."""


@dataclass(frozen=True)
class Shared:
    """What all the batches of one worker share."""

    holder: str
    registry: Registry
    blocks: KnownBlocks
    early_stops: EarlyStops


class AgentBatch:
    def __init__(
        self,
        batch: Batch,
        agent: Callable[[str], Agent],
        shared: Shared,
        buffer: ReportBuffer,
        keep_session: Callable[[Agent, Call], None],
    ) -> None:
        self._keep_session = keep_session
        self._jobs = [_Progress(job, task_id=job.call.task_id) for job in batch.jobs]
        self._shared = shared
        self._agent = agent
        self._buffer = buffer
        self._lineage = batch.lineage
        self._records = SendRecords(batch)
        self._live: LiveWork | None = None
        self._keep: Callable[[_Progress], bool] = lambda progress: True
        self._helpers: list[asyncio.Task[None]] = []
        self._abandoned = False
        self._for_another = batch.owner is not None
        self._began = time.monotonic()
        self._reported: set[tuple[str, int]] = set()
        """The keys and turns that it has reported on. Handing an answer over reports nothing."""
        self._named_late = False
        """The run may have given a send up and closed, and the activity's result would be lost."""

    async def attend(self) -> list[Report]:
        """Never ends as cancelled: the workflow takes that to mean that nothing was sent."""
        with contextlib.ExitStack() as stack:
            if self._lineage is not None:
                tracking = self._shared.registry.track(self._lineage, self._stop_early)
                self._live = stack.enter_context(tracking)
            await self._attend_all()
        return await self._final_reports(read_back=False)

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

    def abandon(self, why: activity.ActivityCancellationDetails | None) -> None:
        if self._unfinished():
            self._helpers.append(asyncio.create_task(self._leave_once_abandoned(why)))

    def leave(self) -> None:
        self._release(lambda each: False)

    def result(self, reports: list[Report]) -> list[dict[str, Any]]:
        self._buffer.see_that_it_arrives(reports)
        return [report.plain() for report in reports]

    async def stop(self) -> list[Report]:
        try:
            await asyncio.gather(*(self._stop(each) for each in self._jobs))
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            if why is None or not why.not_found:
                raise
            return []  # The run has closed, or given this up: no failure to log.
        return await self._final_reports(read_back=True)

    async def _final_reports(self, read_back: bool) -> list[Report]:
        async def rest() -> list[Report]:
            if self._abandoned or self._for_another or self._named_late:
                await self._buffer.flush()
            return await self._buffer.take(self._reported, read_back)

        taking = asyncio.create_task(rest())
        while not taking.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([taking])
        return taking.result()

    # Leaving. None of it cancels a remote task: another worker picks up the watch.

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
        self._abandoned = True
        self._release(lambda each: each.in_flight)
        await asyncio.sleep(_SEND_WAIT)
        self._release(lambda each: False)

    # The jobs.

    def _refuse_unknown_agents(self) -> bool:
        """A misspelt name should fail before its siblings have been sent."""
        refusals = {}
        for each in self._jobs:
            try:
                self._agent(each.job.call.agent)
            except ConfigError as error:
                refusals[each.job.call.key] = Report(state="unsent", detail=str(error))
        if not refusals or any(each.job.action != "start" for each in self._jobs):
            return False
        for each in self._jobs:
            later = Report(state="unsent", retry_in=0)
            self._put(each, None, refusals.get(each.job.call.key, later))
        return True

    async def _attend(self, progress: _Progress) -> None:
        job, agent = progress.job, None
        try:
            agent = self._agent(job.call.agent)
            if job.action == "start" and (unsent := await self._prepare(progress, agent)):
                await self._bring_cancel(progress, unsent)
                self._put(progress, agent, unsent)
                return
            progress.in_flight = job.action != "watch"
            self._keep_session(agent, job.call)
            await self._relay(progress, agent)
        except Exception as error:
            scrub = agent.scrubber if agent else of_this_process
            if not isinstance(error, ConfigError):
                trace = "".join(traceback.format_exception(error))
                logger.error("an adapter failed: %s", scrub.diagnostic(trace))
            sent = job.action != "start" or progress.in_flight or progress.task_id
            why = scrub.describe(error)
            self._put(
                progress, agent, Report(fault=why) if sent else Report(state="unsent", detail=why)
            )

    async def _prepare(self, progress: _Progress, agent: Agent) -> Report | None:
        began = time.monotonic()
        try:
            unsent = await self._refuse_if_blocked(progress) or await agent.prepare()
            slow = time.monotonic() - began > _SLOW_PREPARATION
            later = unsent or slow or not await self._records.may_send() or self._heard(progress)
        except asyncio.CancelledError:
            return Report(state="unsent", retry_in=0)
        if unsent is not None and unsent.retry_in == 0:
            unsent.retry_in = 0.1  # To the workflow, 0 means that this was no attempt.
        return unsent or (Report(state="unsent", retry_in=0) if later else None)

    async def _refuse_if_blocked(self, progress: _Progress) -> Report | None:
        if self._lineage is None:
            return None
        try:
            block = await self._shared.blocks.on_sends(self._lineage.root, progress.job.call.agent)
        except RPCError as error:
            return Report(state="unsent", detail=describe(error), retry_in=1)
        why = block and block.reason and f"sends are blocked for {block.selector}"
        return Report(state="unsent", detail=why) if why else None

    async def _relay(self, progress: _Progress, agent: Agent) -> None:
        job = progress.job
        if job.action != "start" and await self._records.never_left(job.call):
            self._put(progress, agent, Report(state="unsent", retry_in=0))
            await self._buffer.flush()
            return
        stop = partial(self._shared.early_stops.stop, agent)
        with traced(job):
            begin = stop if job.action == "stop" else getattr(agent, job.action)
            async with contextlib.aclosing(begin(job.call)) as reports:
                async for report in reports:
                    if report.state == "unsent" and report.retry_in == 0:
                        report.retry_in = 0.1
                    named = report.task_id is not None or report.state is not None
                    answering = progress.job.action == "answer"
                    progress.in_flight &= not (report.placed if answering else named)
                    progress.held |= report.held
                    if is_last := report.state in (*ENDED, "unsent", "resend") or report.fault:
                        await self._bring_cancel(progress, report)
                    self._put(progress, agent, report)
                    if not is_last:
                        self._stop_one_early(progress)
                    if not self._keep(progress):
                        return

    # Cancels from the feed.

    def _heard(self, progress: _Progress) -> KnownCancel | None:
        stoppable = progress.job.call.on_cancel == "cancel"
        return self._live.heard if self._live and stoppable else None

    def _stop_early(self) -> None:
        for each in self._jobs:
            if each.task and not each.task.done():
                self._stop_one_early(each)

    def _stop_one_early(self, progress: _Progress) -> None:
        call, heard = progress.job.call, self._heard(progress)
        if heard is None or progress.task_id in (None, progress.stopped):
            return
        progress.stopped, cancel = progress.task_id, heard.cancel
        stop = call.model_copy(update={"parts": [], "trace": {}})
        stop.task_id, stop.context_id = progress.task_id, progress.context_id or call.context_id
        stop.reason, stop.stop_by = cancel.reason, cancel.stop_by
        stop.unplaced &= progress.in_flight
        seconds = max(cancel.stop_by - cancel.time, winddown.LEAST_GRACE)
        self._shared.early_stops.begin(self._agent(call.agent), stop, seconds)

    async def _bring_cancel(self, progress: _Progress, report: Report) -> None:
        """The run must hear of a task's end together with the cancel that may have caused it.

        It would otherwise take the end for a failure and start a fallback, or take work that was
        cut short for a success and commit.
        """
        if self._live is None or progress.job.call.on_cancel != "cancel":
            return
        if progress.job.action != "start":
            await self._shared.registry.ask_ancestors(self._live)
        if (heard := self._live.heard) is None:
            return
        if heard.is_bulk and progress.stopped:
            # The bulk cancel comes to its runs a few at a time, so as not to flood Temporal.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._buffer.stopping.wait(), _BULK_WAIT)
        report.caught, report.root_cancel = True, None if heard.is_own else heard.cancel

    async def _stop(self, progress: _Progress) -> None:
        call, agent = progress.job.call, None
        try:
            agent = self._agent(call.agent)
            # By its length, so that a worker whose clock is ahead of Temporal's still asks.
            sent_at = activity.info().current_attempt_scheduled_time.timestamp()
            left = (call.stop_by or 0) - max(min(time.time(), sent_at + 1), sent_at)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(left, 1)):
                    await self._relay(progress, agent)
        except Exception as error:
            why = (agent.scrubber if agent else of_this_process).describe(error)
            self._put(progress, agent, Report(obstacle=f"unreachable: {why}"))

    def _put(self, progress: _Progress, agent: Agent | None, report: Report) -> None:
        call = progress.job.call
        stopping = progress.job.action == "stop" and report.state != "unsent"
        report.key, report.turn, report.read_back = call.key, call.turn, stopping
        self._reported.add((call.key, call.turn))
        report.caught |= self._for_another
        report.protocol = agent.protocol if agent else None
        report.holder = self._shared.holder if report.local else None
        if report.session is not None:
            report.session.holder = self._shared.holder
        named = report.task_id not in (None, progress.task_id)
        self._named_late |= named and time.monotonic() - self._began > winddown.LEAST_GRACE / 2
        progress.task_id = report.task_id or progress.task_id
        progress.context_id = report.context_id or progress.context_id
        news = named or report.fault or report.local or report.state not in (None, "working")
        if stopping or (report.state in ENDED and self._buffer.stopping.is_set()):
            self._buffer.put(report, _STOP_NEWS + _STOP_NEWS_A_TASK * len(self._jobs))
        else:
            self._buffer.put(report, PROMPTLY if news or report.placed else None)
        if news or report.obstacle:
            said = report.model_dump(include={"state", "obstacle", "fault"}, exclude_none=True)
            fields = {"run": call.run, "agent": call.agent, "task_id": progress.task_id, **said}
            logger.info("read back" if stopping else "agent reported", extra={"fields": fields})
