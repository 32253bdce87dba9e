"""Sees every call to Temporal that a workflow makes, and picks out those of a delegation's code."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import Priority
from temporalio.worker import (
    Interceptor,
    StartActivityInput,
    StartChildWorkflowInput,
    StartLocalActivityInput,
    StartNexusOperationInput,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from countermand.model import names
from countermand.saga import patches, scopes, step_header
from countermand.saga.raw.calls import RawCall
from countermand.saga.raw.declared import Declaration
from countermand.saga.run import RunState
from countermand.saga.workflow import DelegationWorkflow


class CallInterceptor(Interceptor):
    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        return _Inbound


class _Inbound(WorkflowInboundInterceptor):
    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        super().init(_Outbound(outbound))


class _Outbound(WorkflowOutboundInterceptor):
    def start_activity(self, input: StartActivityInput) -> Any:
        if prepare := step_header.prepare.get():
            return self.next.start_activity(prepare(input))
        return _start_activity(input, self.next.start_activity)

    def start_local_activity(self, input: StartLocalActivityInput) -> Any:
        if _run_of(input.activity) and patches.is_on(names.LOCAL_ACTIVITY_PATCH):
            return _start_activity(_as_ordinary(input), self.next.start_activity)
        return _start_activity(input, self.next.start_local_activity)

    async def start_child_workflow(self, input: StartChildWorkflowInput) -> Any:
        fields = {"raw": "workflow", "run_id": input.id}
        if input.parent_close_policy == workflow.ParentClosePolicy.ABANDON:
            fields["on_cancel"] = "detach"
        if call := _open(input.workflow, input.cancellation_type.name, **fields):
            waits = workflow.ChildWorkflowCancellationType.WAIT_CANCELLATION_COMPLETED
            start = replace(input, cancellation_type=waits)
            return await call.start_other(partial(self.next.start_child_workflow, start))
        return await self.next.start_child_workflow(input)

    async def start_nexus_operation(self, input: StartNexusOperationInput[Any, Any]) -> Any:
        if call := _open(input.operation_name, input.cancellation_type.name, raw="nexus"):
            waits = workflow.NexusOperationCancellationType.WAIT_COMPLETED
            start = replace(input, cancellation_type=waits)
            return await call.start_other(partial(self.next.start_nexus_operation, start))
        return await self.next.start_nexus_operation(input)


def _as_ordinary(local: StartLocalActivityInput) -> StartActivityInput:
    """A local activity acts before Temporal records it, so a lost workflow task would hide it."""
    options = {k: v for k, v in vars(local).items() if k != "local_retry_threshold"}
    return StartActivityInput(
        task_queue=None,
        heartbeat_timeout=None,
        disable_eager_execution=False,
        versioning_intent=None,
        priority=Priority.default,
        **options,
    )


def _start_activity(start: step_header.Start, send: Callable[[step_header.Start], Any]) -> Any:
    if _is_the_users(start.activity) and (declaration := Declaration.of(start.activity)):
        return declaration.start(start, send)
    timeout = start.start_to_close_timeout or start.schedule_to_close_timeout
    seconds = timeout.total_seconds() if timeout else None
    call = _open(start.activity, start.cancellation_type.name, raw="activity", timeout=seconds)
    return call.start_activity(start, send) if call else send(start)


def _is_the_users(name: str) -> bool:
    return not (scopes.in_library.get() or name.startswith(names.PREFIX))


def _run_of(name: str) -> RunState | None:
    """The run whose own code makes this call."""
    if not _is_the_users(name):
        return None
    instance = workflow.instance()
    if not isinstance(instance, DelegationWorkflow) or instance.run_state.root.phase == "starting":
        return None  # A plain workflow's, or that of another interceptor before the run began.
    return instance.run_state


def _open(name: str, cancellation: str, **fields: Any) -> RawCall | None:
    run = _run_of(name)
    return RawCall.open(run, name, cancellation, **fields) if run else None
