"""The activity that stops a batch of agents' tasks, side by side.

For each task, `Agent.stop` asks the agent to stop and reads the task back, until it has ended or
the grace has. All that it learns goes to the run as reports: in the activity's result, or sooner in
a signal if some task is slow. The run alone decides what they mean. A stop is safe to repeat.
"""

import asyncio
import contextlib
import time
from typing import Any

from temporalio import activity

from countermand.agents.base import Agent
from countermand.agents.secrets.scrubber import of_this_process
from countermand.model import names
from countermand.model.calls import Report
from countermand.model.messages import Batch, Job
from countermand.step.context import heartbeats
from countermand.worker.state import WorkerState
from countermand.worker.tasks.batch import OpenBatch, traced


class StopActivity:
    def __init__(self, state: WorkerState) -> None:
        self._state = state

    @activity.defn(name=names.STOP)
    async def stop(self, given: dict[str, Any]) -> list[dict[str, Any]]:
        wanted = Batch.model_validate(given)
        with contextlib.closing(self._state.open(wanted)) as batch, heartbeats():
            try:
                await asyncio.gather(*(self._stop_in_time(batch, job) for job in wanted.jobs))
            except asyncio.CancelledError:
                why = activity.cancellation_details()
                if why is None or not why.not_found:
                    raise
                return []  # The run has closed, or given this up: no failure to log.
            return batch.as_result(await batch.last_reports(read_back=True))

    async def _stop_in_time(self, batch: OpenBatch, job: Job) -> None:
        """One task's trouble is reported, and does not fail the stops of the others."""
        agent = None
        try:
            agent = batch.agent(job.call.agent)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_seconds_left(job)):
                    await self._stop(batch, job, agent)
        except Exception as error:
            why = (agent.scrubber if agent else of_this_process).describe(error)
            batch.report(job, agent, Report(obstacle=f"unreachable: {why}"))

    async def _stop(self, batch: OpenBatch, job: Job, agent: Agent) -> None:
        if await batch.report_if_never_sent(job, agent):
            return
        with traced(job):
            # This is `agent.stop`, unless the worker has begun that already on word from the feed.
            async with contextlib.aclosing(self._state.early_stops.stop(agent, job.call)) as news:
                async for report in news:
                    batch.report(job, agent, report)


def _seconds_left(job: Job) -> float:
    """Of the grace. It goes by its length, so that a worker whose clock is ahead still asks."""
    sent_at = activity.info().current_attempt_scheduled_time.timestamp()
    now = max(min(time.time(), sent_at + 1), sent_at)
    return max((job.call.stop_by or 0) - now, 1)
