"""Sees to it that the sweep runs soon after a run is orphaned, and seldom otherwise.

A sweep costs Actions and a look at Temporal's listing costs none. So the schedule is slow, and each
worker looks for orphans and triggers the schedule when it finds one.
"""

import asyncio
import logging
from datetime import UTC, datetime, timedelta

from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleSpec,
    ScheduleUpdate,
)

from countermand.client.repairs import orphans
from countermand.model import names
from countermand.model.errors import describe
from countermand.saga import visibility

_ANYWAY_EVERY = 3600

logger = logging.getLogger(__name__)


async def install(client: Client, task_queue: str, every: float) -> None:
    id = names.sweep_id(task_queue)
    action = ScheduleActionStartWorkflow(names.SWEEP, id=id, task_queue=task_queue)
    period = timedelta(seconds=max(round(every), _ANYWAY_EVERY))
    spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(period)])
    try:
        await client.create_schedule(id, Schedule(action=action, spec=spec))
    except ScheduleAlreadyRunningError:
        handle = client.get_schedule_handle(id)
        schedule = (await handle.describe()).schedule
        if [interval.every for interval in schedule.spec.intervals] != [period]:
            schedule.spec = spec
            await handle.update(lambda _: ScheduleUpdate(schedule))


async def trigger_for_orphans(client: Client, task_queue: str, every: float) -> None:
    """Temporal skips a trigger while a sweep is running, so many workers start only one."""
    schedule = client.get_schedule_handle(names.sweep_id(task_queue))
    since: datetime | None = None
    handled: set[str] = set()
    while True:
        began, is_searchable = datetime.now(UTC), client.namespace in visibility.registered
        try:
            since = since or await orphans.last_sweep(client, task_queue)
            found = orphans.closed_since(client, task_queue, since, is_searchable)
            runs = [run async for run in found]
            handled &= {run.run_id for run in runs}
            for run in (run for run in runs if run.run_id not in handled):
                if not await orphans.is_handled(client, run):
                    if not (await schedule.describe()).schedule.state.paused:
                        await schedule.trigger()
                    break
                handled.add(run.run_id)
            since = began
        except Exception as error:
            fields = {"error": describe(error)}
            logger.debug("orphans were not looked for", extra={"fields": fields})
        await asyncio.sleep(max(every, 1))
