"""A run that has continued as new is several executions to Temporal, and one run to its callers."""

from datetime import UTC, datetime

from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus

from countermand.client.rpc import describe
from countermand.model import names

NOT_CONTINUED = "ExecutionStatus != 'ContinuedAsNew'"


def has_continued(run: WorkflowExecution) -> bool:
    """If so, a later execution stands for the run."""
    return run.status == WorkflowExecutionStatus.CONTINUED_AS_NEW


async def first_start(run: WorkflowExecution) -> datetime:
    try:
        before = await run.memo_value(names.CONTINUED, None)
    except KeyError:  # It is behind another fleet's codec.
        before = None
    return datetime.fromtimestamp(before["started"], UTC) if before else run.start_time


async def earliest(client: Client, run: WorkflowExecution) -> str:
    """The first of the run's executions that Temporal still has."""
    execution, memo = run.run_id, run.raw_info.memo.fields
    while names.CONTINUED in memo:
        events = client.get_workflow_handle(run.id, run_id=execution).fetch_history_events(
            page_size=1
        )
        started = (await anext(events)).workflow_execution_started_event_attributes
        if (before := await describe(client, run.id, started.continued_execution_run_id)) is None:
            break
        execution, memo = before.run_id, before.raw_info.memo.fields
    return execution
