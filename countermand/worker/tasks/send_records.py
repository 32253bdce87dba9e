"""What history says of a send: that it never left, or what its message was.

Temporal may hand a send to a worker that has died or been cut off, and then nobody can tell from
the agent whether it arrived. So a worker first records, in a heartbeat, that it is about to send.
An activity that has ended with no such heartbeat sent nothing, and now never can.
"""

import asyncio
from datetime import timedelta

from temporalio import activity
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import AsyncActivityCancelledError, Client
from temporalio.service import RPCError

from countermand.client.rpc import decode
from countermand.model import names
from countermand.model.calls import Call
from countermand.model.messages import Batch, Execution

DETAILS = ("may have sent",)
"""Every heartbeat of an activity that sends must have these, for each replaces the last."""
_MARK = " (records its sends)"
"""Ends the identity of such a worker. One of 0.1.0 sends without a record."""
_RECORD_WAIT = timedelta(seconds=5)
_READ_SECONDS = 0.75


def identity(given: str | None, client: Client) -> str:
    return (given or client.identity) + _MARK


class SendRecords:
    """For the current activity. All the jobs of its batch share one request of each kind."""

    def __init__(self, batch: Batch) -> None:
        self._owner = batch.owner
        self._recording: asyncio.Task[bool] | None = None
        self._reading: asyncio.Task[set[str]] | None = None

    async def may_send(self) -> bool:
        """False if the activity is cancelled, or its run has given it up."""
        self._recording = self._recording or asyncio.create_task(_record())
        return await asyncio.shield(self._recording)

    async def never_left(self, call: Call) -> bool:
        if call.task_id is not None or call.resent:
            return False
        self._reading = self._reading or asyncio.create_task(self._read(call.run))
        return call.key in await asyncio.shield(self._reading)

    async def _read(self, run: str) -> set[str]:
        info = activity.info()
        execution = info.workflow_run_id or ""
        if self._owner is not None:
            execution = self._owner.execution
        elif info.workflow_type == names.FOLLOW_UP:
            execution = (info.workflow_id or "").rpartition("/")[2]
        try:
            async with asyncio.timeout(_READ_SECONDS):
                return await _unsent(activity.client(), Execution(run=run, execution=execution))
        except Exception:  # Then there is no evidence, and a stop must not wait for any.
            return set()


async def restore_message(call: Call) -> None:
    """For a send that is repeated. A replay of the run's code may have computed another since."""
    client, info = activity.client(), activity.info()
    run = client.get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
    async for event in run.fetch_history_events():
        batch = await _batch_in(client, run.id, event)
        for job in batch.jobs if batch else ():
            if job.action == "start" and job.call.key == call.key and not job.call.resent:
                call.parts, call.cwd = job.call.parts, job.call.cwd


async def _batch_in(client: Client, run: str, event: HistoryEvent) -> Batch | None:
    scheduled = event.activity_task_scheduled_event_attributes
    if scheduled.activity_type.name != names.ATTEND:
        return None
    return Batch.model_validate(await decode(client, run, scheduled.input.payloads[0]))


async def _record() -> bool:
    handle = activity.client().get_async_activity_handle(task_token=activity.info().task_token)
    try:
        await handle.heartbeat(*DETAILS, rpc_timeout=_RECORD_WAIT)
    except (AsyncActivityCancelledError, RPCError):
        return False
    return True


async def _unsent(client: Client, run: Execution) -> set[str]:
    """The keys of the tasks whose latest send in this history surely did not leave."""
    handle = client.get_workflow_handle(run.run, run_id=run.execution)
    described = await handle.describe()
    # The run was closed before its history was read, so what is pending will stay as it is.
    left_pending = {
        pending.activity_id
        for pending in described.raw_description.pending_activities
        if described.close_time is not None
        and not pending.heartbeat_details.payloads
        and (not pending.HasField("last_started_time") or _records(pending.last_worker_identity))
    }
    latest: dict[str, int] = {}
    takers: dict[int, str] = {}
    unrecorded: set[int] = set()
    async for event in handle.fetch_history_events():
        scheduled = event.activity_task_scheduled_event_attributes
        started = event.activity_task_started_event_attributes
        timed_out = event.activity_task_timed_out_event_attributes
        if batch := await _batch_in(client, run.run, event):
            latest |= {job.call.key: event.event_id for job in batch.jobs if job.action == "start"}
            # After a reset, a batch may have been sent from the history that was cut off.
            if batch.execution != run.execution:
                takers[event.event_id] = ""
            elif scheduled.activity_id in left_pending:
                unrecorded.add(event.event_id)
        elif started.scheduled_event_id:
            takers.setdefault(started.scheduled_event_id, started.identity)
        elif _records(takers.get(timed_out.scheduled_event_id, "")) and not (
            timed_out.failure.timeout_failure_info.last_heartbeat_details.payloads
        ):
            unrecorded.add(timed_out.scheduled_event_id)
    return {key for key, event_id in latest.items() if event_id in unrecorded}


def _records(worker: str) -> bool:
    return worker.endswith(_MARK)
