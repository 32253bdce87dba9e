"""What every activity for a batch of tasks has: their agents, and a way to report to their run."""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from temporalio import activity

from countermand.agents.base import Agent
from countermand.model import winddown
from countermand.model.calls import ENDED, Report
from countermand.model.messages import Batch, Execution, Job
from countermand.model.values import Identity
from countermand.worker.reports import PROMPTLY, ReportBuffers
from countermand.worker.tasks.pool import AgentPool
from countermand.worker.tasks.send_records import SendRecords

_STOP_NEWS, _STOP_NEWS_A_TASK = 0.25, 0.002
"""Most stops are over sooner, and then the activity's result says all."""

logger = logging.getLogger(__name__)


@dataclass
class _Ids:
    task: str | None
    context: str


class OpenBatch:
    """For the current activity. It holds the run's agents and report buffer until it is closed."""

    def __init__(
        self, batch: Batch, own_queue: str, agents: AgentPool, buffers: ReportBuffers
    ) -> None:
        info = activity.info()
        own = Execution(run=info.workflow_id or "", execution=info.workflow_run_id or "")
        self.run = batch.owner or own
        self.identity = batch.identity or Identity()
        self.records = SendRecords(batch)
        self.ids = {job.call.key: _Ids(job.call.task_id, job.call.context_id) for job in batch.jobs}
        """The latest that each task has been reported to have."""
        self.may_have_closed = self._for_another = batch.owner is not None
        """If so, the run would never get the activity's result."""
        self._holder = own_queue
        self._began = time.monotonic()
        self._reported: set[tuple[str, int]] = set()
        """The keys and turns that it has reported on. Handing an answer over reports nothing."""
        self._held = contextlib.ExitStack()
        self.agent = self._held.enter_context(agents.acting_for(self.identity))
        self.buffer = self._held.enter_context(buffers.of(self.run.run, self.run.execution))
        self.buffer.learn(batch.flushes, batch.history_bytes)
        if batch.unwinding:
            self.buffer.stopping.set()

    def close(self) -> None:
        self._held.close()

    def report(self, job: Job, agent: Agent | None, report: Report) -> None:
        call, ids = job.call, self.ids[job.call.key]
        stopping = job.action == "stop" and report.state != "unsent"
        report.key, report.turn, report.read_back = call.key, call.turn, stopping
        self._reported.add((call.key, call.turn))
        report.caught |= self._for_another
        report.protocol = agent.protocol if agent else None
        report.holder = self._holder if report.local else None
        if report.session is not None:
            report.session.holder = self._holder
        named = report.task_id not in (None, ids.task)
        if named and time.monotonic() - self._began > winddown.LEAST_GRACE / 2:
            self.may_have_closed = True  # It may have given the send up.
        ids.task, ids.context = report.task_id or ids.task, report.context_id or ids.context
        news = named or report.fault or report.local or report.state not in (None, "working")
        if stopping or (report.state in ENDED and self.buffer.stopping.is_set()):
            self.buffer.put(report, _STOP_NEWS + _STOP_NEWS_A_TASK * len(self.ids))
        else:
            self.buffer.put(report, PROMPTLY if news or report.placed else None)
        if news or report.obstacle:
            said = report.model_dump(include={"state", "obstacle", "fault"}, exclude_none=True)
            fields = {"run": call.run, "agent": call.agent, "task_id": ids.task, **said}
            logger.info("read back" if stopping else "agent reported", extra={"fields": fields})

    async def report_if_never_sent(self, job: Job, agent: Agent) -> bool:
        """Whether history shows that the task's send never left, so that there is no task."""
        if never_left := await self.records.never_left(job.call):
            self.report(job, agent, Report(state="unsent", retry_in=0))
            await self.buffer.flush()
        return never_left

    async def last_reports(self, read_back: bool) -> list[Report]:
        """Those that the run has yet to be sent. A cancel does not lose them."""

        async def rest() -> list[Report]:
            if self.may_have_closed:
                await self.buffer.flush()
            return await self.buffer.take(self._reported, read_back)

        taking = asyncio.create_task(rest())
        while not taking.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([taking])
        return taking.result()

    def as_result(self, reports: list[Report]) -> list[dict[str, Any]]:
        """For the current activity to return."""
        self.buffer.see_that_it_arrives(reports)
        return [report.plain() for report in reports]


@contextlib.contextmanager
def traced(job: Job) -> Iterator[None]:
    """An OpenTelemetry span around one job, whose context the adapter passes on to the agent."""
    if "temporalio.contrib.opentelemetry" not in sys.modules:
        yield  # Nothing has brought a trace this far.
        return
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    with trace.get_tracer("countermand").start_as_current_span(
        f"{job.action} {job.call.agent}",
        kind=trace.SpanKind.CLIENT,
        attributes={"countermand.run": job.call.run, "countermand.agent": job.call.agent},
    ):
        # Only the trace's ids. Baggage is the caller's own business, and not an agent's.
        TraceContextTextMapPropagator().inject(job.call.trace)
        yield
