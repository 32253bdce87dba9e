"""The error that code gets from one of Temporal's own calls when the call is cancelled."""

import asyncio

from temporalio import workflow
from temporalio.exceptions import (
    ActivityError,
    CancelledError,
    ChildWorkflowError,
    NexusOperationError,
)

from countermand.model.entry import StepEntry


class _ActivityCancelled(ActivityError, asyncio.CancelledError):
    pass


class _ChildCancelled(ChildWorkflowError, asyncio.CancelledError):
    pass


class _OperationCancelled(NexusOperationError, asyncio.CancelledError):
    pass


def cancel_error(entry: StepEntry, of_scope: bool) -> BaseException:
    """Temporal's usual error for a cancelled call. A scope's cancel is a CancelledError too."""
    error: BaseException
    if entry.raw == "activity":
        error = (_ActivityCancelled if of_scope else ActivityError)(
            "Activity cancelled",
            scheduled_event_id=0,
            started_event_id=0,
            identity="",
            activity_type=entry.target,
            activity_id=entry.key,
            retry_state=None,
        )
    elif entry.raw == "workflow":
        error = (_ChildCancelled if of_scope else ChildWorkflowError)(
            "Child Workflow execution cancelled",
            namespace=workflow.info().namespace,
            workflow_id=entry.run_id or "",
            run_id=entry.execution or "",
            workflow_type=entry.target,
            initiated_event_id=0,
            started_event_id=0,
            retry_state=None,
        )
    else:
        error = (_OperationCancelled if of_scope else NexusOperationError)(
            "Nexus operation cancelled",
            scheduled_event_id=0,
            endpoint="",
            service="",
            operation=entry.target,
            operation_token="",
        )
    error.__cause__ = CancelledError()
    return error
