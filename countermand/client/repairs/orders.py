"""Hands a closed run to its follow-up, and passes an operator's repairs on to it."""

from typing import Literal

from temporalio import client as temporal
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from countermand.client.connection import Connection
from countermand.client.history import earlier_runs, follow_ups
from countermand.client.history.reader import History
from countermand.client.history.tree import (
    WAS_RESET,
    RunTree,
    read_follow_up,
    read_tree,
    stranded_children,
)
from countermand.client.rpc import describe, follow_up_id, in_parallel, is_gone
from countermand.model import names, recovery
from countermand.model.errors import Lost, UsageError, clip
from countermand.model.messages import (
    ORPHANED,
    CancelRequest,
    Execution,
    Followed,
    Handover,
    Repair,
)
from countermand.model.outcome import unclean
from countermand.model.views.markdown import code
from countermand.saga import priorities

CUT_SHORT = (temporal.WorkflowExecutionStatus.TERMINATED, temporal.WorkflowExecutionStatus.CANCELED)
_CLOSED_MEANWHILE = "AcceptedUpdateCompletedWorkflow"


async def follow_up(
    client: temporal.Client,
    run: Execution,
    task_queue: str,
    handover: Handover | None = None,
    signal: tuple[str, object] | None = None,
) -> bool:
    """Start the one follow-up that a run can have. False if it has been started before.

    A `signal`, with its argument, goes with the start, or else to the follow-up that is open.
    """
    id = await follow_up_id(client, run.run, run.execution)
    earlier = await describe(client, id)
    if handover is None and earlier is not None and earlier.status in CUT_SHORT:
        # No other history says what it was told to undo, or which run it had started.
        ledger = await read_follow_up(history := History(client, id))
        is_told = ledger and (ledger.root.decisions or ledger.root.resumed_by)
        if is_told and history.termination != WAS_RESET:
            handover = history.handover()
    is_of = run.follow_up if isinstance(run, Followed) else None
    followed = earlier or await describe(client, is_of or run.run, run.execution)
    try:
        await client.start_workflow(
            names.FOLLOW_UP,
            (handover or run).plain(),
            id=id,
            task_queue=task_queue,
            id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
            static_summary=f"what {code(run.run, 100)} left behind",
            start_signal=signal[0] if signal else None,
            start_signal_args=signal[1:] if signal else [],
            priority=priorities.like(followed, urgent=True),
        )
    except WorkflowAlreadyStartedError:
        return False
    return True


async def wind_down(connection: Connection, run: str, by: str | None) -> None:
    """End a stranded run, and give it a follow-up."""
    known = await read_tree(client := connection.temporal, run)
    if not known.closed:
        if not known.is_stranded:
            below = ", ".join(known.ledger.root.stranded)
            advice = f"give this command {below}" if below else "use `countermand cancel`"
            raise UsageError(f"{run} is not stranded; {advice}")
        await _end_stranded(connection, known, by)
    elif known.ledger.root.unclean != recovery.UNSWEPT:
        return
    await follow_up(client, known.execution, known.history.task_queue)


async def _end_stranded(connection: Connection, known: RunTree, by: str | None) -> None:
    """Children that are stranded too go first, for its undos would not wait for an orphan's."""
    client = connection.temporal
    handle = client.get_workflow_handle(known.execution.run, run_id=known.execution.execution)
    stranded = await stranded_children(client, known)
    children = [each.execution.run for each in stranded if not each.ledger.root.is_committed]
    if children:  # So that its own agents stop meanwhile.
        await handle.signal(names.CANCEL, CancelRequest(code=ORPHANED, by=by).plain())
    for each in connection.hooks:
        await each.after_cancel(client, await handle.describe(), None)

    async def end(child: str) -> None:
        await wind_down(connection, child, by)
        await order(connection, child, "retry", None, by)

    await in_parallel(end, children)
    await handle.terminate(reason="it was stranded" + (f", and {by} wound it down" if by else ""))


async def order(
    client: Connection,
    run: str,
    action: Literal["retry", "resolve"],
    path: str | None,
    by: str | None = None,
    note: str | None = None,
    force: bool = False,
) -> None:
    """Give the order to the follow-up that owns each entry, and wait until it has been done."""
    if action == "resolve" and not (note and note.strip()):
        raise UsageError("say in the note what was done by hand")
    repair = Repair(action=action, by=by and clip(by, 200), note=note and clip(note), force=force)
    tree = await _latest(client.temporal, run)
    ids = await follow_ups.listed(client.temporal, run)
    earlier = await earlier_runs.in_debt(client.temporal, run, tree.execution.execution, ids)
    if not (tree.closed or earlier):
        raise UsageError(f"{run} has not settled yet; wait for it with `countermand show --wait`")
    if path is not None:
        await _give(client.temporal, *_named(tree, earlier, path), repair)
        return
    for each in [tree] * tree.closed + [*reversed(earlier.values())]:
        await _give(client.temporal, each, None, repair)


async def _latest(client: temporal.Client, run: str) -> RunTree:
    try:
        return await read_tree(client, run)
    except RPCError as error:
        if is_gone(error) and (left := await earlier_runs.latest(client, run)):
            return left
        raise


def _named(tree: RunTree, earlier: dict[str, RunTree], path: str) -> tuple[RunTree, str]:
    """The run that a path is about, and the path within it. An earlier one need not be named."""
    first, _, rest = path.partition("/")
    places = [(tree, path), *((each, path) for each in earlier.values())]
    if first in earlier:
        places.insert(0, (earlier[first], rest))
    for each, within in places:
        if within in map(each.ledger.path, unclean(each.ledger, each.ledger.root)):
            return each, within
    return places[0]


async def _give(client: temporal.Client, tree: RunTree, path: str | None, repair: Repair) -> None:
    ledger = tree.ledger
    if repair.action == "retry" or path is None:
        entries = recovery.to_retry(ledger, path)
    else:
        entries = recovery.to_resolve(ledger, path)
    newer = ledger.root.superseded_by
    if newer is not None and entries and repair.action == "retry" and not repair.force:
        raise UsageError(
            f"{newer} may have begun with the same supersede key or conversation, and this undo "
            "could overwrite its work; `resolve` it, or if it is still right, give --force"
        )
    # With nothing named, the root's follow-up still asks every unconfirmed child again.
    root = [tree.execution.run] * (path is None)
    for owner in dict.fromkeys([entry.owner for entry in entries] + root):
        if owner not in tree.executions:
            raise UsageError(f"give this order to the run that it belongs to, {owner}")
        if owner in tree.unread:  # No worker could replay that follow-up, so it would never answer.
            raise Lost(tree.unread[owner])
        run = tree.followed.get(owner) or Execution(run=owner, execution=tree.executions[owner])
        repair.keys = [entry.key for entry in entries if entry.owner == owner]
        if unclean(ledger, ledger.root):
            await send(client, run, names.REPAIR, repair.plain())


async def send(client: temporal.Client, run: Execution, update: str, argument: object) -> None:
    """Send an update to the follow-up of an unclean run, which is started if need be."""
    id = await follow_up_id(client, run.run, run.execution)
    if (kept := await describe(client, run.run, run.execution)) is None:
        await _revive(client, run, id)
    elif kept.close_time is None:
        raise UsageError(f"{run.run} has not settled yet; wait for it with `show --wait`")
    else:
        await follow_up(client, run, kept.task_queue)
    try:
        await client.get_workflow_handle(id).execute_update(update, argument)
    # A follow-up closes only when there is nothing left to mend.
    except temporal.WorkflowUpdateFailedError as error:
        if getattr(error.cause, "type", None) != _CLOSED_MEANWHILE:
            raise
    except RPCError as error:
        if not is_gone(error):
            raise


async def _revive(client: temporal.Client, run: Execution, id: str) -> None:
    """If someone has ended the follow-up of a run that is past retention, start it again."""
    history = History(client, id)
    ledger = await read_follow_up(history)
    if ledger and history.closed_at is not None and unclean(ledger, ledger.root):
        await follow_up(client, run, history.task_queue, history.handover())
