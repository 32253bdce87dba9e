"""Puts text into Temporal's visibility queries."""

from collections.abc import AsyncIterator

from temporalio.client import Client, WorkflowExecution


def quoted(text: str) -> str:
    """As a string in a visibility query."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def can_match(text: str) -> bool:
    """Temporal's SQL stores escape these twice, and then match nothing."""
    return not set(text) & set('"\\')


async def executions(client: Client, run: str) -> AsyncIterator[WorkflowExecution]:
    """All that Temporal lists under this id."""
    if can_match(run):
        async for each in client.list_workflows(f"WorkflowId = {quoted(run)}"):
            yield each
