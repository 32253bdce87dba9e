"""Records cancels, and says from what Temporal alone knows whether one is in time."""

import contextlib
import json
from functools import partial

from temporalio import client as temporal
from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from countermand.addons.feed import client as feed
from countermand.addons.feed.rules import FeedEntry
from countermand.addons.stranded import client as stranded
from countermand.client.connection import Connection
from countermand.client.read_tree import read_tree
from countermand.client.rpc import is_gone
from countermand.model import names
from countermand.model.entry import Entry
from countermand.model.errors import UsageError
from countermand.model.ledger import Ledger
from countermand.model.messages import CancelRequest, Options, Receipt, Standing, Status
from countermand.model.outcome import Outcome
from countermand.model.recovery import path_at_home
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


async def cancel(
    client: temporal.Client, run: WorkflowExecutionDescription, request: CancelRequest
) -> Receipt:
    """Send our signal, which records every repeat, and Temporal's cancel, which others can see."""
    handle, answer = client.get_workflow_handle(run.id), await standing(run)
    if run.close_time is not None:
        return Receipt(answer=answer)
    request.in_feed = answer == "accepted"
    native = partial(handle.cancel, reason=json.dumps(request.plain()))
    try:
        await handle.signal(names.CANCEL, request.plain())
    except RPCError as error:
        if is_gone(error):
            closed_as = await standing(await handle.describe())
            return Receipt(answer=answer if closed_as == "already-canceling" else closed_as)
        await native()  # Either one is enough, and a run takes only so many signals.
    if answer == "accepted":
        entry = FeedEntry(reason=request.reason, execution=run.run_id, stop_by=request.stop_by)
        await feed.write(client, run.task_queue, entry)
        with contextlib.suppress(RPCError):
            await native()
    await _pass_on_if_stranded(client, run, request)
    return Receipt(answer=answer)


async def _pass_on_if_stranded(
    client: temporal.Client, run: WorkflowExecutionDescription, request: CancelRequest
) -> None:
    """A worker does the same at the task's next failure, but that may be minutes away."""
    if stranded.may_be_stranded(run):
        with contextlib.suppress(RPCError):
            await stranded.stop_if_stranded(client, run.id, run.run_id, request)


def child_standing(ledger: Ledger, path: str) -> tuple[Entry, Standing]:
    """The child at `path`, and the answer that a cancel of it would get now."""
    kinds = ("agent", "branch", "delegation")
    child = ledger.find(path)
    if child is None or child.kind not in kinds:
        children = [e for e in ledger.entries.values() if e.kind in kinds and e is not ledger.root]
        known = ", ".join(ledger.path(entry) for entry in children[:20]) or "none yet"
        run = ledger.root.owner
        raise UsageError(f"{run} has no child called {path!r}; its children are: {known}")
    if child.committed is not None or child.phase in ("completed", "failed"):
        return child, "too-late"
    unwanted = ledger.top(child).reason or child.cause or child.phase in ENDED
    return child, "already-canceling" if unwanted else "accepted"


async def cancel_child(
    client: temporal.Client, run: str, path: str, request: CancelRequest
) -> Receipt:
    ledger = (await read_tree(client, run)).ledger
    child, answer = child_standing(ledger, path)
    request = request.model_copy(update={"child": path_at_home(ledger, child)})
    try:
        await (owner := client.get_workflow_handle(child.owner)).signal(
            names.CANCEL, request.plain()
        )
        await _pass_on_if_stranded(client, await owner.describe(), request)
    except RPCError as error:
        if not is_gone(error):
            raise
        return Receipt(answer="too-late" if answer == "accepted" else answer)
    return Receipt(answer=answer)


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
