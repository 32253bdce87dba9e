"""Stops the agents of a run that is cancelled and cannot act on it."""

import asyncio
import contextlib
from datetime import timedelta
from itertools import groupby
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from countermand.model import limits, names
from countermand.model.entry import TaskEntry
from countermand.model.messages import Batch, Job, Stops
from countermand.saga.versioning import service_workflow

_BATCH = 25
"""So few that an argument stays out of the store, whatever its reason says."""
_HOLDER_WAIT = timedelta(seconds=5)


@service_workflow(names.STOP_STRANDED, sandboxed=False)
class StopStranded:
    """What the agents say goes to the run. Its undos wait until it is mended or swept."""

    @workflow.run
    async def run(self, given: dict[str, Any]) -> None:
        stops, batches = Stops.model_validate(given), []
        for _, group in groupby(sorted(stops.tasks, key=_place), _place):
            tasks = list(group)
            batches += [tasks[start : start + _BATCH] for start in range(0, len(tasks), _BATCH)]
        await asyncio.gather(*(_stop(stops, batch) for batch in batches))


def _place(task: TaskEntry) -> tuple[str, str]:
    return task.holder or "", task.host or ""


async def _stop(stops: Stops, tasks: list[TaskEntry]) -> None:
    stop_by = workflow.time() + stops.grace
    jobs = [Job(action="stop", call=e.call(reason=e.reason, stop_by=stop_by)) for e in tasks]
    queues = {tasks[0].holder: _HOLDER_WAIT} if tasks[0].holder else {}
    control = names.host_queue(names.control_queue(stops.task_queue), tasks[0].host)
    for queue, wait in (queues | {control: timedelta(seconds=limits.HOST_WAIT)}).items():
        with contextlib.suppress(ActivityError):
            await workflow.execute_activity(
                names.STOP,
                Batch(
                    jobs=jobs, owner=stops.owner, identity=stops.identity, unwinding=True
                ).plain(),
                task_queue=queue,
                schedule_to_start_timeout=wait,
                start_to_close_timeout=timedelta(seconds=stops.grace + 30),
                heartbeat_timeout=timedelta(seconds=4),
                retry_policy=RetryPolicy(maximum_attempts=10),
            )
            return
