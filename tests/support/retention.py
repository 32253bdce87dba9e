"""Stands in for the end of a workflow's retention."""

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from countermand.client.rpc import describe
from tests.support.fleet import eventually


async def expire(temporal, id, execution=None):
    """Remove the latest execution with this id, or the one named."""
    execution = execution or (await describe(temporal, id)).run_id
    await temporal.workflow_service.delete_workflow_execution(
        DeleteWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=id, run_id=execution),
        )
    )

    async def is_gone():
        return await describe(temporal, id, execution) is None

    await eventually(is_gone)


async def expire_all(temporal, id):
    """Remove a closed workflow, with each execution that it has continued from."""
    execution, chain = (await describe(temporal, id)).run_id, []
    while execution:
        chain.append(execution)
        events = temporal.get_workflow_handle(id, run_id=execution).fetch_history_events()
        started = (await anext(events)).workflow_execution_started_event_attributes
        execution = started.continued_execution_run_id
    for execution in reversed(chain):
        await expire(temporal, id, execution)
