"""Reads a memo's value, even one that was too large to stay in the memo."""

from typing import Any

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client, WorkflowExecutionDescription

from countermand.client.history import executions
from countermand.client.rpc import decode
from countermand.model import names
from countermand.model.errors import Lost


async def given(client: Client, run: WorkflowExecutionDescription, key: str) -> Any:
    """One that was given at the start. None if there is none, or it is past retention."""
    if _is_in_history(value := await run.memo_value(key, None)):
        value = await executions.first_memo(client, run, key)
    return None if _is_in_history(value) else value


async def final(client: Client, run: WorkflowExecutionDescription, key: str) -> Any:
    """One that the run wrote as it settled. None if there is none."""
    if not _is_in_history(value := await run.memo_value(key, None)):
        return value
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace,
        execution=WorkflowExecution(workflow_id=run.id, run_id=run.run_id),
        maximum_page_size=4,
    )
    while True:
        page = await client.workflow_service.get_workflow_execution_history_reverse(
            request, retry=True
        )
        for event in page.history.events:
            memo = event.workflow_properties_modified_event_attributes.upserted_memo.fields
            if key in memo and names.ABRIDGED not in memo:
                return await decode(client, run.id, memo[key])
        if not page.next_page_token:
            raise Lost(f"the history of {run.id} lacks its {key}")
        request.next_page_token = page.next_page_token


def _is_in_history(value: Any) -> bool:
    return isinstance(value, dict) and names.IN_HISTORY in value
