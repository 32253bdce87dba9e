"""Puts text into Temporal's visibility queries."""

from collections.abc import AsyncIterator
from datetime import datetime

from temporalio.client import Client, WorkflowExecution

from countermand.settings import visibility_reads


def quoted(text: str) -> str:
    """As a string in a visibility query."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def can_match(text: str) -> bool:
    """Temporal's SQL stores escape these twice, and then match nothing."""
    return not set(text) & set('"\\')


async def executions(client: Client, run: str) -> AsyncIterator[WorkflowExecution]:
    """All that Temporal lists under this id."""
    if can_match(run):
        async for each in visibility_reads.workflows(client, f"WorkflowId = {quoted(run)}"):
            yield each


async def executions_between(
    client: Client, run: str, first: datetime, last: datetime
) -> AsyncIterator[WorkflowExecution]:
    """Those under this id that started between these times, whatever characters the id has."""
    query = f"StartTime BETWEEN '{first.isoformat()}' AND '{last.isoformat()}'"
    query += f" AND WorkflowId = {quoted(run)}" if can_match(run) else ""
    async for each in visibility_reads.workflows(client, query):
        if each.id == run:
            yield each
