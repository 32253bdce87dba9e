"""Finds the runs that closed without settling."""

from collections.abc import AsyncIterator
from datetime import timedelta

from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError

from countermand.client import fleet
from countermand.client.repairs import quoted
from countermand.client.rpc import is_gone
from countermand.model import names

# Listing lags behind closing, so each sweep looks this far behind the start of the last.
_OVERLAP = timedelta(minutes=10)


def is_ours(run: WorkflowExecution) -> bool:
    memo = run.raw_info.memo.fields
    return any(key in memo for key in (names.OPTIONS, names.JOURNAL, names.STATUS))


def is_orphan(run: WorkflowExecution) -> bool:
    settled = names.OUTCOME in run.raw_info.memo.fields
    return run.close_time is not None and is_ours(run) and not settled


def query(searchable: bool) -> str:
    """Matches every orphan, and as little else as the namespace allows."""
    if searchable:
        unsettled = f"{names.STATE} IN ('working', 'input-required', 'canceling')"
        return (
            f"(ExecutionStatus IN ('Terminated', 'TimedOut') "
            f"OR (ExecutionStatus != 'Running' AND {unsettled}))"
        )
    return "ExecutionStatus IN ('Terminated', 'TimedOut', 'Failed')"


async def unswept(client: Client, task_queue: str) -> AsyncIterator[WorkflowExecution]:
    """The orphans with no follow-up, of those that closed since the last sweep that succeeded."""
    on_queue = f"TaskQueue = {quoted(task_queue)}"
    conditions = [on_queue, query(await fleet.is_searchable(client))]
    sweeps = f"{on_queue} AND WorkflowType = '{names.SWEEP}' AND ExecutionStatus = 'Completed'"
    async for last in client.list_workflows(sweeps, limit=1, page_size=1):
        conditions.append(f"CloseTime > '{(last.start_time - _OVERLAP).isoformat()}'")
    async for run in client.list_workflows(" AND ".join(conditions)):
        if is_orphan(run) and not await _is_handled(client, run):
            yield run


async def _is_handled(client: Client, run: WorkflowExecution) -> bool:
    try:
        await client.get_workflow_handle(names.follow_up_id(run.id, run.run_id)).describe()
    except RPCError as error:
        if not is_gone(error):
            raise
    else:
        return True
    # A reset terminates a run and carries on in another, which still owns all that it started.
    try:
        latest = await client.get_workflow_handle(run.id).describe()
        this = await client.get_workflow_handle(run.id, run_id=run.run_id).describe()
    except RPCError as error:
        if not is_gone(error):
            raise
        return True
    first = this.raw_info.first_run_id
    return latest.run_id != run.run_id and latest.raw_info.first_run_id == first
