"""A run that has continued as new, or been reset, is several executions to Temporal."""

from datetime import UTC, datetime
from typing import Any

from temporalio.api.history.v1 import WorkflowExecutionStartedEventAttributes
from temporalio.client import (
    Client,
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowHistoryEventFilterType,
)
from temporalio.service import RPCError

from countermand.client.rpc import decode, describe, is_gone
from countermand.model import names

NOT_CONTINUED = "ExecutionStatus != 'ContinuedAsNew'"


def has_continued(run: WorkflowExecution) -> bool:
    """If so, a later execution stands for the run."""
    return run.status == WorkflowExecutionStatus.CONTINUED_AS_NEW


async def was_reset(client: Client, run: str, execution: str) -> bool:
    """If so, another execution carries on, and answers for all that this one started."""
    this = await describe(client, run, execution)
    if this is None or this.raw_description.workflow_extended_info.reset_run_id:
        return this is not None
    # A reset that is made from an older execution terminates the latest, and leaves no mark on it.
    latest = await describe(client, run)
    return (
        this.status == WorkflowExecutionStatus.TERMINATED
        and latest is not None
        and latest.run_id != execution
        and latest.raw_info.first_run_id == this.raw_info.first_run_id
    )


async def successor_of(client: Client, closed: WorkflowExecutionDescription) -> str | None:
    if reset_to := closed.raw_description.workflow_extended_info.reset_run_id:
        return reset_to
    if has_continued(closed):
        handle = client.get_workflow_handle(closed.id, run_id=closed.run_id)
        closing = WorkflowHistoryEventFilterType.CLOSE_EVENT
        end = await anext(handle.fetch_history_events(event_filter_type=closing))
        return end.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
    if await was_reset(client, closed.id, closed.run_id):
        return (await client.get_workflow_handle(closed.id).describe()).run_id
    return None


async def first_start(run: WorkflowExecution) -> datetime:
    try:
        before = await run.memo_value(names.CONTINUED, None)
    except KeyError:  # It is behind another fleet's codec.
        before = None
    return datetime.fromtimestamp(before["started"], UTC) if before else run.start_time


async def earliest(client: Client, run: WorkflowExecution, since: float = 0) -> str:
    """The first of the run's executions that Temporal still has, or the one open at `since`."""
    while names.CONTINUED in run.raw_info.memo.fields and run.start_time.timestamp() > since:
        started = await _start_of(client, run.id, run.run_id)
        before = started and await describe(client, run.id, started.continued_execution_run_id)
        if before is None or before.run_id == run.run_id:
            break
        run = before
    return run.run_id


async def first_input(client: Client, run: WorkflowExecutionDescription) -> list[Any] | None:
    """The arguments that the run was started with. None if they are past retention.

    Those of a later execution are not the caller's: they hold the ledger.
    """
    if (started := await _first_event(client, run)) is None:
        return None
    return [await decode(client, run.id, payload) for payload in started.input.payloads] or [None]


async def first_memo(client: Client, run: WorkflowExecutionDescription, key: str) -> Any:
    """What the run was started with under `key`, which its code may have changed since."""
    memo = ((await _first_event(client, run)) or run.raw_info).memo.fields
    return await decode(client, run.id, memo[key]) if key in memo else None


async def _first_event(
    client: Client, run: WorkflowExecutionDescription
) -> WorkflowExecutionStartedEventAttributes | None:
    is_later = names.CONTINUED in run.raw_info.memo.fields
    return await _start_of(client, run.id, run.raw_info.first_run_id if is_later else run.run_id)


async def _start_of(
    client: Client, run: str, execution: str
) -> WorkflowExecutionStartedEventAttributes | None:
    """None if the execution is past retention."""
    events = client.get_workflow_handle(run, run_id=execution).fetch_history_events(page_size=1)
    try:
        return (await anext(events)).workflow_execution_started_event_attributes
    except RPCError as error:
        if is_gone(error):
            return None
        raise
