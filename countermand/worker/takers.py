"""Finds the workers that have taken attempts at a step.

Temporal keeps only the latest attempt's worker, and the failure of the attempt before. So each
worker also notes on its host the attempts that it takes.
"""

from collections import Counter

from temporalio import activity
from temporalio.api.common.v1 import Header, Payload
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.failure.v1 import Failure
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import WorkflowHandle
from temporalio.service import RPCError

from countermand.agents.processes import worker_records
from countermand.client.history.attempts import was_unseen
from countermand.client.rpc import is_gone
from countermand.model import names
from countermand.model.messages import StepHeader
from countermand.model.unseen import WorkerName
from countermand.step.context import heartbeats

Workers = list[str] | None
"""All that may have an attempt at an activity. None if any of them is not known."""

_MOST_ATTEMPTS = 100


def note_own(worker: WorkerName) -> None:
    info = activity.info()
    worker_records.note_attempt(
        _name(info.workflow_run_id, info.activity_id, info.attempt), str(worker)
    )


def before(execution: str | None, activity_id: str, attempt: int) -> Workers:
    """Those of all earlier attempts, since each may have failed to tell of the one before."""
    if attempt > _MOST_ATTEMPTS:
        return None
    found = [worker_records.worker_of(_name(execution, activity_id, n)) for n in range(1, attempt)]
    return list(filter(None, found)) if all(found) else None


def _name(execution: str | None, activity_id: str, attempt: int) -> str:
    return f"{execution}/{activity_id}/{attempt}"


def of_pending(execution: str | None, pending: PendingActivityInfo) -> Workers:
    id, identity = pending.activity_id, pending.last_worker_identity
    if pending.state != PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED:
        return _up_to(execution, id, pending.attempt, identity, pending.last_failure)
    if pending.HasField("last_failure") and not was_unseen(pending.last_failure):
        return before(execution, id, pending.attempt - 1)
    return _up_to(execution, id, pending.attempt - 1, identity) if pending.attempt > 1 else []


def _up_to(
    execution: str | None, id: str, last: int, identity: str, failure: Failure | None = None
) -> Workers:
    """`failure` is that of the attempt before the last."""
    was_seen = failure is not None and not was_unseen(failure)
    worker, earlier = WorkerName.read(identity), before(execution, id, last - was_seen)
    return None if worker is None or earlier is None else [str(worker), *earlier]


@activity.defn(name=names.FIND_WORKERS)
async def find_workers(run: str, execution: str, keys: list[str]) -> dict[str, Workers]:
    """For each of these steps, to which no attempt can be added."""
    try:
        with heartbeats():
            handle = activity.client().get_workflow_handle(run, run_id=execution)
            return await _in_history(handle, set(keys))
    except RPCError as error:
        if is_gone(error):
            return {}
        raise


async def _in_history(run: WorkflowHandle[object, object], keys: set[str]) -> dict[str, Workers]:
    described = await run.describe()
    ids: dict[int, str] = {}
    steps: dict[int, str] = {}
    found: dict[int, Workers] = {}
    async for event in run.fetch_history_events():
        scheduled = event.activity_task_scheduled_event_attributes
        started = event.activity_task_started_event_attributes
        if scheduled.activity_id:
            ids[event.event_id] = scheduled.activity_id
            if (key := _step_in(scheduled.header)) in keys:
                steps[event.event_id] = key
        elif (at := started.scheduled_event_id) in steps:
            attempt = started.attempt, started.identity, started.last_failure
            found[at] = _up_to(run.run_id, ids[at], *attempt)
    places = {ids[at]: at for at in steps}
    for pending in described.raw_description.pending_activities:
        if (at := places.get(pending.activity_id, 0)) in steps:
            found[at] = of_pending(run.run_id, pending) if described.close_time else None
    # A raw call's id may be used again, and then nothing tells whose attempt is whose.
    uses, starts = Counter(ids.values()), Counter(steps.values())
    return {key: found.get(at) for at, key in steps.items() if uses[ids[at]] == starts[key] == 1}


def _step_in(header: Header) -> str:
    try:
        step = StepHeader.model_validate_json(header.fields.get(names.STEP, Payload()).data)
    except ValueError:
        return ""
    return "" if step.is_undo else step.key
