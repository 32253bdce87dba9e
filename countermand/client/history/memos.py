"""Reads a memo's value, even one that was too large to stay in the memo."""

from typing import Any

from temporalio.client import Client, WorkflowExecutionDescription

from countermand.client.history import executions
from countermand.client.rpc import decode, newest_first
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
    async for event in newest_first(client, run.id, run.run_id):
        memo = event.workflow_properties_modified_event_attributes.upserted_memo.fields
        if key in memo and names.ABRIDGED not in memo:
            return await decode(client, run.id, memo[key])
    raise Lost(f"the history of {run.id} lacks its {key}")


def _is_in_history(value: Any) -> bool:
    return isinstance(value, dict) and names.IN_HISTORY in value
