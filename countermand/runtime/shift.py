"""One activity's work with agents: a batch of sends, watches, answers or stops, side by side."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from temporalio import activity

from countermand.agents.base import Agent, Tellable
from countermand.model.calls import ENDED, Report
from countermand.model.errors import ConfigError, describe
from countermand.model.messages import Batch, Job
from countermand.runtime.outbox import PROMPTLY, Outbox
from countermand.runtime.shortcut import Shortcut
from countermand.runtime.tracing import traced

_SLOW_PREPARATION = 0.5
"""A send that had to wait longer than this asks the workflow again, which may have cancelled."""
_STOP_NEWS, _STOP_NEWS_A_TASK = 0.25, 0.002
"""Most stops are over sooner, and then the activity's result says all."""
_SEND_WAIT = 300.0
"""How long a send's reply is awaited for the follow-up, once the run has closed."""
_CLOSED_CHECK = 10.0

logger = logging.getLogger(__name__)


@dataclass
class _Progress:
    job: Job
    task: asyncio.Task[None] | None = None
    in_flight: bool = False
    """A send or an answer is out, and nobody else could learn what its reply says."""
    held: bool = False
    task_id: str | None = None
    tipped: str | None = None


class Shift:
    def __init__(
        self,
        batch: Batch,
        agent: Callable[[str], Agent],
        outbox: Outbox,
        holder: str,
        shortcut: Shortcut | None,
    ) -> None:
        self._jobs = [_Progress(job, task_id=job.call.task_id) for job in batch.jobs]
        self._agent = agent
        self._outbox = outbox
        self._holder = holder
        self._shortcut = shortcut
        self._keep: Callable[[_Progress], bool] = lambda progress: True
        self._disowned = False
        self._for_another = batch.owner is not None

    async def attend(self) -> list[Report]:
        """Never ends as cancelled: the workflow takes that to mean that nothing was sent."""
        if not self._refuse_unknown_agents():
            for each in self._jobs:
                each.task = asyncio.create_task(self._attend(each))
        helpers = [asyncio.create_task(self._leave_on_shutdown())]
        try:
            while tasks := self._unfinished():
                try:
                    await asyncio.wait(tasks)
                except asyncio.CancelledError:
                    why = activity.cancellation_details()
                    if why is None or why.worker_shutdown:
                        self._let_go(lambda each: False)
                    else:
                        helpers.append(asyncio.create_task(self._leave_once_disowned(why)))
        finally:
            for helper in helpers:
                helper.cancel()
        return await self._hand_in(read_back=False)

    async def stop(self) -> list[Report]:
        try:
            await asyncio.gather(*(self._stop(each) for each in self._jobs))
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            if why is None or not why.not_found:
                raise
            return []  # The run has closed, or given this up: no failure to log.
        return await self._hand_in(read_back=True)

    async def _hand_in(self, read_back: bool) -> list[Report]:
        async def rest() -> list[Report]:
            if self._disowned or self._for_another:
                await self._outbox.flush()
            return await self._outbox.take({each.job.call.key for each in self._jobs}, read_back)

        taking = asyncio.create_task(rest())
        while not taking.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([taking])
        return taking.result()

    # Leaving. None of it cancels a remote task: another worker picks up the watch.

    def _unfinished(self) -> list[asyncio.Task[None]]:
        return [each.task for each in self._jobs if each.task and not each.task.done()]

    def _let_go(self, keep: Callable[[_Progress], bool]) -> None:
        self._keep = keep
        for each in self._jobs:
            if each.task and not each.task.cancelling() and not keep(each):
                each.task.cancel()

    async def _leave_on_shutdown(self) -> None:
        await activity.wait_for_worker_shutdown()
        if not self._disowned:
            self._let_go(lambda each: each.in_flight or each.held)

    async def _leave_once_disowned(self, why: activity.ActivityCancellationDetails) -> None:
        if why.cancel_requested and not why.not_found:
            # That was meant for a send still in the queue. No second notice will come.
            info = activity.info()
            run = activity.client().get_workflow_handle(
                info.workflow_id or "", run_id=info.workflow_run_id
            )
            while not self._outbox.closed:
                await asyncio.sleep(_CLOSED_CHECK)
                with contextlib.suppress(Exception):
                    self._outbox.closed = (await run.describe()).close_time is not None
        self._disowned = True
        self._let_go(lambda each: each.in_flight)
        await asyncio.sleep(_SEND_WAIT)
        self._let_go(lambda each: False)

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
                self._put(progress, agent, unsent)
                return
            progress.in_flight = job.action != "watch"
            await self._relay(progress, agent)
        except Exception as error:
            if not isinstance(error, ConfigError):
                logger.exception("an adapter failed")
            sent = job.action != "start" or progress.in_flight or progress.task_id
            why = describe(error)
            self._put(
                progress, agent, Report(fault=why) if sent else Report(state="unsent", detail=why)
            )

    async def _prepare(self, progress: _Progress, agent: Agent) -> Report | None:
        began = time.monotonic()
        try:
            unsent = await agent.prepare()
        except asyncio.CancelledError:
            return Report(state="unsent", retry_in=0)
        if unsent is not None and unsent.retry_in == 0:
            unsent.retry_in = 0.1  # To the workflow, 0 means that this was no attempt.
        slow = time.monotonic() - began > _SLOW_PREPARATION
        return unsent or (Report(state="unsent", retry_in=0) if slow else None)

    async def _relay(self, progress: _Progress, agent: Agent) -> None:
        with traced(progress.job):
            async with contextlib.aclosing(
                getattr(agent, progress.job.action)(progress.job.call)
            ) as reports:
                async for report in reports:
                    if report.state == "unsent" and report.retry_in == 0:
                        report.retry_in = 0.1
                    named = report.task_id is not None or report.state is not None
                    answering = progress.job.action == "answer"
                    progress.in_flight &= not (report.placed if answering else named)
                    progress.held |= report.held
                    await self._mind_the_root(progress, agent, report)
                    self._put(progress, agent, report)
                    if not self._keep(progress):
                        return

    async def _mind_the_root(self, progress: _Progress, agent: Agent, report: Report) -> None:
        job = progress.job
        if self._shortcut is None or job.action == "stop" or job.call.on_cancel != "cancel":
            return
        task_id = report.task_id or progress.task_id
        direct = isinstance(agent, Tellable) and not progress.held
        if direct and task_id not in (None, progress.tipped):
            progress.tipped = task_id
            call = job.call.model_copy(update={"task_id": task_id})
            self._shortcut.began(call, maybe_listed=job.action != "start")
        if report.state in ENDED or report.fault:
            report.root_cancel = await self._shortcut.ended(job.call)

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
            self._put(progress, agent, Report(obstacle=f"unreachable: {describe(error)}"))

    def _put(self, progress: _Progress, agent: Agent | None, report: Report) -> None:
        call, stopping = progress.job.call, progress.job.action == "stop"
        report.key, report.turn, report.read_back = call.key, call.turn, stopping
        report.caught = self._for_another
        report.protocol = agent.protocol if agent else None
        report.holder = self._holder if report.local else None
        named = report.task_id not in (None, progress.task_id)
        progress.task_id = report.task_id or progress.task_id
        news = named or report.fault or report.local or report.state not in (None, "working")
        if stopping or (report.state in ENDED and self._outbox.stopping.is_set()):
            self._outbox.put(report, _STOP_NEWS + _STOP_NEWS_A_TASK * len(self._jobs))
        else:
            self._outbox.put(report, PROMPTLY if news or report.placed else None)
        if news or report.obstacle:
            said = report.model_dump(include={"state", "obstacle", "fault"}, exclude_none=True)
            fields = {"run": call.run, "agent": call.agent, "task_id": progress.task_id, **said}
            logger.info("read back" if stopping else "agent reported", extra={"fields": fields})
