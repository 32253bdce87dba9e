"""Tells the store which payloads are ours, where the type of their workflow does not."""

import weakref
from dataclasses import replace
from typing import Any

from temporalio import activity
from temporalio.api.enums.v1 import CommandType
from temporalio.converter import DataConverter, StorageDriverStoreContext
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
    WorkflowInstance,
    WorkflowInstanceDetails,
)

from countermand.model import names
from countermand.saga.workflow import DelegationWorkflow
from countermand.settings import store

_COMPLETE = CommandType.COMMAND_TYPE_COMPLETE_WORKFLOW_EXECUTION


def marking(instance: WorkflowInstance, details: WorkflowInstanceDetails) -> WorkflowInstance:
    """All that our workflows send is ours, but for the result of a run with no parent of ours."""
    is_run, info = issubclass(details.defn.cls, DelegationWorkflow), details.info
    if not (is_run or info.workflow_type.startswith(names.PREFIX)):
        return instance
    is_root = is_run and names.LINK not in info.raw_memo
    # Weak, because a cycle would delay freeing the workflow.
    unmarked: Any = weakref.WeakMethod(instance.get_external_store_context)

    def context_of(command: Any) -> StorageDriverStoreContext:
        context: StorageDriverStoreContext = unmarked()(command)
        is_public = is_root and command is not None and command.command_type == _COMPLETE
        target = {"namespace": info.namespace, **(vars(context.target) if context.target else {})}
        return replace(context, target=store.Marked(**target, is_public=is_public))

    vars(instance)["get_external_store_context"] = context_of
    return instance


class StepWatcher(Interceptor):
    """A worker may run the steps of a delegation that it does not have."""

    def __init__(self, converter: DataConverter) -> None:
        self._converter = converter

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Noting(next, self._converter)


class _Noting(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, converter: DataConverter) -> None:
        super().__init__(next)
        self._converter = converter

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        info = activity.info()
        if names.STEP in input.headers or info.activity_type.startswith(names.PREFIX):
            store.note_delegations(self._converter, filter(None, [info.workflow_type]))
        return await super().execute_activity(input)
