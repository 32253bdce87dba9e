"""What Temporal's records say of attempts that it has stopped waiting for, and that may act yet."""

from temporalio.api.enums.v1 import TimeoutType
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import WorkflowExecutionDescription, WorkflowHandle

from countermand.model import names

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
