"""What Temporal's records say of attempts that it has stopped waiting for, and that may act yet."""

from collections import Counter

from temporalio.api.common.v1 import Header, Payload
from temporalio.api.enums.v1 import PendingActivityState, TimeoutType
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import WorkflowExecutionDescription, WorkflowHandle

from countermand.model import names
from countermand.model.messages import StepHeader
from countermand.model.unseen import WorkerName

_OF_AN_ATTEMPT = (TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE, TimeoutType.TIMEOUT_TYPE_HEARTBEAT)


def find_pending(run: WorkflowExecutionDescription, activity_id: str) -> PendingActivityInfo | None:
    pending = run.raw_description.pending_activities
    return next((each for each in pending if each.activity_id == activity_id), None)


def was_unseen(failure: Failure) -> bool:
    """Whether an attempt that failed so may be working still."""
    return (
        failure.timeout_failure_info.timeout_type in _OF_AN_ATTEMPT
        or failure.application_failure_info.type == names.OVERRAN
    )


def last_worker(pending: PendingActivityInfo) -> str | None:
    """The one worker that may have an attempt at it. "" if none may, and None if it is not known.

    Temporal keeps only the latest attempt's worker, and the failure of the attempt before.
    """
    if pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED:
        if pending.attempt == 1:
            return ""
        return _only_worker(pending.attempt - 1, None, pending.last_worker_identity)
    return _only_worker(pending.attempt, pending.last_failure, pending.last_worker_identity)


def _only_worker(attempt: int, before: Failure | None, identity: str) -> str | None:
    is_alone = attempt == 1 or (attempt == 2 and before is not None and not was_unseen(before))
    worker = WorkerName.read(identity)
    return str(worker) if worker and is_alone else None


async def last_workers(run: WorkflowHandle[object, object], keys: set[str]) -> dict[str, str]:
    """`last_worker` for each of these steps of which it is known, once no attempt can follow."""
    described = await run.describe()
    steps: dict[int, str] = {}
    latest: dict[str, int] = {}  # A raw call's id may be used again.
    found: dict[str, str | None] = {}
    async for event in run.fetch_history_events():
        scheduled = event.activity_task_scheduled_event_attributes
        started = event.activity_task_started_event_attributes
        if scheduled.activity_id:
            latest[scheduled.activity_id] = event.event_id
            if (key := _step_in(scheduled.header)) in keys:
                steps[event.event_id] = key
        elif started.scheduled_event_id in steps:
            worker = _only_worker(started.attempt, started.last_failure, started.identity)
            found[steps[started.scheduled_event_id]] = worker
    for pending in described.raw_description.pending_activities:
        if step := steps.get(latest.get(pending.activity_id, 0)):
            found[step] = last_worker(pending) if described.close_time else None
    times = Counter(steps.values())
    return {key: worker for key, worker in found.items() if worker is not None and times[key] == 1}


def _step_in(header: Header) -> str:
    try:
        step = StepHeader.model_validate_json(header.fields.get(names.STEP, Payload()).data)
    except ValueError:
        return ""
    return "" if step.is_undo else step.key


async def given_up_on(workflow: WorkflowHandle[object, object]) -> str | None:
    """The name of an activity of `workflow` that may have such an attempt."""
    scheduled: dict[int, HistoryEvent] = {}
    async for event in workflow.fetch_history_events():
        if event.HasField("activity_task_scheduled_event_attributes"):
            scheduled[event.event_id] = event
        elif id := _leaves_in_doubt(event, scheduled):
            return scheduled[id].activity_task_scheduled_event_attributes.activity_type.name
    return None


def _leaves_in_doubt(event: HistoryEvent, scheduled: dict[int, HistoryEvent]) -> int | None:
    """The id of the event that scheduled the activity, if `event` does."""
    started = event.activity_task_started_event_attributes
    if was_unseen(started.last_failure):
        return started.scheduled_event_id
    timed_out = event.activity_task_timed_out_event_attributes
    if timed_out.started_event_id or was_unseen(timed_out.failure.cause):
        return timed_out.scheduled_event_id
    # A cancel between two attempts leaves no trace of the first.
    canceled = event.activity_task_canceled_event_attributes
    if (id := canceled.scheduled_event_id) and not canceled.started_event_id:
        options = scheduled[id].activity_task_scheduled_event_attributes
        limits = (options.start_to_close_timeout, options.heartbeat_timeout)
        waited = event.event_time.ToDatetime() - scheduled[id].event_time.ToDatetime()
        if any(limit and limit <= waited for limit in (each.ToTimedelta() for each in limits)):
            return id
    return None
