"""How a child workflow that a delegation's code started with Temporal's own call has ended."""

from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus

from countermand.client.cancels import cancel_for_parent, status_of
from countermand.client.history import attempts
from countermand.client.repairs import orphans
from countermand.client.rpc import describe
from countermand.model.entry import StepEntry
from countermand.model.messages import WorkflowEnd
from countermand.model.states import Phase

_PHASES: dict[WorkflowExecutionStatus | None, Phase] = {
    WorkflowExecutionStatus.COMPLETED: "completed",
    WorkflowExecutionStatus.CANCELED: "canceled",
    WorkflowExecutionStatus.FAILED: "failed",
}


async def check(client: Client, child: StepEntry) -> WorkflowEnd:
    """One that is open and unwanted is asked to stop."""
    if (run := await _find(client, child)) is None:
        if child.execution is None:
            return WorkflowEnd(phase="unsent")
        return WorkflowEnd(phase="failed", unclean="Temporal no longer has it")
    if run.close_time is None:
        if child.reason is not None and child.on_cancel == "cancel":
            started = child.model_copy(update={"execution": run.raw_info.first_run_id})
            await cancel_for_parent(client, started)
        return WorkflowEnd()
    end = WorkflowEnd(phase=_PHASES.get(run.status, "failed"))
    if orphans.is_ours(run):
        if not ((await status_of(run)).clean or await orphans.is_clean_now(client, run)):
            end.unclean = f"it is a delegation that is not clean; see `countermand show {run.id}`"
    elif run.status not in _PHASES:
        how = "timed out" if run.status == WorkflowExecutionStatus.TIMED_OUT else "was terminated"
        end.unclean = f"it {how}, so what it left behind is unknown"
    elif name := await attempts.given_up_on(client.get_workflow_handle(run.id, run_id=run.run_id)):
        end.unclean = f"an attempt at {name} was not seen to end, and may act yet"
    return end


async def _find(client: Client, child: StepEntry) -> WorkflowExecutionDescription | None:
    """Its latest run, unless another workflow has taken the id."""
    assert child.run_id is not None
    run = await describe(client, child.run_id)
    if child.execution is None:
        return run if run and run.parent_id == child.owner else None
    if run is not None and run.raw_info.first_run_id == child.execution:
        return run
    return await describe(client, child.run_id, child.execution)
