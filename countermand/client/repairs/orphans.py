"""Finds the runs that closed without settling."""

from collections.abc import AsyncIterator
from datetime import datetime, timedelta

from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus

from countermand.client import namespace
from countermand.client.history import follow_ups
from countermand.client.history.executions import has_continued, was_reset
from countermand.client.queries import quoted
from countermand.client.rpc import describe, follow_up_id
from countermand.model import names
from countermand.settings import visibility_reads

# One shard may list its runs later than the rest, so each sweep looks this far before the last.
_OVERLAP = timedelta(minutes=10)


def is_ours(run: WorkflowExecution) -> bool:
    memo = run.raw_info.memo.fields
    return any(key in memo for key in (names.OPTIONS, names.JOURNAL, names.STATUS))


def is_orphan(run: WorkflowExecution) -> bool:
    settled = names.OUTCOME in run.raw_info.memo.fields
    return run.close_time is not None and is_ours(run) and not (settled or has_continued(run))


def query(searchable: bool) -> str:
    """Matches every orphan, and as little else as the namespace allows."""
    if searchable:
        unsettled = f"{names.STATE} IN ('working', 'input-required', 'canceling')"
        return (
            f"(ExecutionStatus IN ('Terminated', 'TimedOut') "
            f"OR (ExecutionStatus = 'Failed' AND {names.STATE} IS NULL) "
            f"OR (ExecutionStatus != 'Running' AND {unsettled}))"
        )
    return "ExecutionStatus IN ('Terminated', 'TimedOut', 'Failed')"


async def candidates(client: Client, task_queue: str) -> AsyncIterator[WorkflowExecution]:
    """The orphans that closed since the last sweep that succeeded."""
    since, searchable = await last_sweep(client, task_queue), await namespace.is_searchable(client)
    async for run in closed_since(client, task_queue, since, searchable):
        yield run


async def last_sweep(client: Client, task_queue: str) -> datetime | None:
    """When the last one that succeeded began."""
    sweeps = f"WorkflowType = '{names.SWEEP}' AND ExecutionStatus = 'Completed'"
    sweeps += f" AND TaskQueue = {quoted(task_queue)}"
    async for last in visibility_reads.workflows(client, sweeps, page_size=1):
        return last.start_time
    return None


async def closed_since(
    client: Client, task_queue: str, since: datetime | None, searchable: bool
) -> AsyncIterator[WorkflowExecution]:
    conditions = [f"TaskQueue = {quoted(task_queue)}", query(searchable)]
    if since is not None:
        conditions.append(f"CloseTime > '{(since - _OVERLAP).isoformat()}'")
    async for run in visibility_reads.workflows(client, " AND ".join(conditions)):
        if is_orphan(run):
            yield run


async def is_handled(client: Client, run: WorkflowExecution) -> bool:
    has_follow_up = await describe(client, await follow_up_id(client, run.id, run.run_id))
    return has_follow_up is not None or await was_reset(client, run.id, run.run_id)


async def is_clean_now(client: Client, run: WorkflowExecution) -> bool:
    """Whether the follow-up of a run that closed unclean has finished."""
    found = await follow_ups.after(client, run.id, run.run_id)
    return bool(found) and found[-1].status == WorkflowExecutionStatus.COMPLETED
