"""Says from what Temporal alone knows whether a cancel is in time, and makes the rarer kinds."""

import contextlib
import json

from temporalio import client as temporal
from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from countermand.client.connection import Connection
from countermand.model import names
from countermand.model.entry import Entry, RunEntry, WorkflowEntry
from countermand.model.errors import UsageError
from countermand.model.ledger import Ledger
from countermand.model.messages import CancelRequest, Options, Standing, Status
from countermand.model.outcome import Outcome
from countermand.model.states import ENDED
from countermand.saga import visibility


async def status_of(run: temporal.WorkflowExecution) -> Status:
    return Status.model_validate(await run.memo_value(names.STATUS, {}))


async def is_committed(run: WorkflowExecutionDescription) -> bool:
    return (await status_of(run)).committed


async def standing(run: WorkflowExecutionDescription) -> Standing:
    """The answer that a cancel would get now."""
    status = await status_of(run)
    if run.status == WorkflowExecutionStatus.CANCELED or status.state == "canceled":
        return "already-canceling"
    if run.close_time is not None or status.committed:
        return "too-late"
    requested = run.raw_description.workflow_extended_info.cancel_requested
    return "already-canceling" if requested or status.state == "canceling" else "accepted"


def standing_when_settled(ledger: Ledger) -> Standing:
    return "already-canceling" if ledger.root.verdict == "canceled" else "too-late"


def child_standing(ledger: Ledger, path: str) -> tuple[Entry, Standing]:
    """The child at `path`, and the answer that a cancel of it would get now."""
    kinds = ("agent", "branch", "delegation")
    child = ledger.find(path)
    if child is None or child.kind not in kinds:
        children = [e for e in ledger.entries.values() if e.kind in kinds and e is not ledger.root]
        known = ", ".join(ledger.path(entry) for entry in children[:20]) or "none yet"
        run = ledger.root.owner
        raise UsageError(f"{run} has no child called {path!r}; its children are: {known}")
    if child.is_committed or child.phase in ("completed", "failed"):
        return child, "too-late"
    unwanted = ledger.top(child).reason or child.why_stopped or child.phase in ENDED
    return child, "already-canceling" if unwanted else "accepted"


async def cancel_for_parent(client: temporal.Client, child: WorkflowEntry) -> None:
    """Cancel a child workflow for a parent that cannot. If it fails, the next look tries again."""
    assert child.run_id is not None and child.reason is not None
    if child.is_raw and child.execution is None:
        return  # The id may be another workflow's.
    request = CancelRequest(**dict(child.reason), door="parent")
    request.keep = isinstance(child, RunEntry) and child.to_keep
    handle = client.get_workflow_handle(child.run_id, first_execution_run_id=child.execution)
    with contextlib.suppress(RPCError):
        await (handle.cancel() if child.is_raw else handle.signal(names.CANCEL, request.plain()))


async def withdraw(client: Connection, run: str, request: CancelRequest) -> bool:
    """Take an unused id for a run that is canceled from the first. False if it is in use."""
    outcome = Outcome(id=run, delegation="", state="canceled", clean=True, reason=request.reason)
    status = Status(state="canceled", reason=request.code, clean=True)
    searchable = await client.searchable()
    try:
        handle = await client.temporal.start_workflow(
            names.WITHDRAWN,
            id=run,
            task_queue=client.task_queue,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            memo={names.OUTCOME: outcome.model_dump(mode="json"), names.STATUS: status.plain()},
            search_attributes=visibility.at_start(Options(), "canceled") if searchable else None,
        )
    except WorkflowAlreadyStartedError:
        return False
    await handle.cancel(reason=json.dumps(request.plain()))
    return True
