"""`undo` and `resume`: checks an order, gives it to the run's follow-up, and waits for it."""

import asyncio
import contextlib
import time
from typing import Any

from pydantic_core import to_jsonable_python
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowUpdateFailedError
from temporalio.service import RPCError

from countermand.client.connection import Connection
from countermand.client.history import executions
from countermand.client.history.tree import RunTree, read_tree
from countermand.client.namespace import ask_workers
from countermand.client.repairs import orders
from countermand.client.rpc import describe, follow_up_id, is_gone, until_closed
from countermand.model import decisions, entry_status, names, recovery
from countermand.model.entry import ActionEntry, StepEntry
from countermand.model.errors import Lost, Unavailable, UnknownRun, UsageError
from countermand.model.errors import describe as describe_error
from countermand.model.messages import CancelRequest, NewRun, Options, Order
from countermand.model.outcome import unclean
from countermand.model.values import Budget, Decision
from countermand.model.views.forecast import Forecast

SAME_INPUT: Any = object()
_GLANCE = 0.2
_PATIENCE = 90.0
"""For a stranded run to get clean. A step whose worker has vanished may take its whole time-out."""


async def undo(connection: Connection, id: str, order: Order, dry_run: bool) -> Forecast:
    client = connection.temporal
    run = await _describe(client, id, order)
    is_given = False
    while True:
        tree = await at_rest(client, run)
        foreseen = decisions.foresee_undo(tree.ledger, order.decision.names)
        if is_given and not foreseen.undo:
            return foreseen
        _check(tree, order)  # Another order may have come first.
        await _check_key(connection, run, order, dry_run)
        if dry_run:
            return foreseen
        is_given = await _give(client, run, tree, order)


async def resume(
    connection: Connection, id: str, order: Order, changes: dict[str, Any], dry_run: bool
) -> str | Forecast:
    """Gives the new run's id. `changes` has what the caller gave of its id, input and options."""
    client = connection.temporal
    run = await _describe(client, id, order)
    while True:
        tree = await at_rest(client, run)
        if (newer := tree.ledger.root.resumed_by) and await describe(client, newer):
            return Forecast(answer="too-late") if dry_run else newer
        order.new_run = await _new_run(connection, run, tree, changes)
        if tree.is_stranded:
            await _check_key(connection, run, order, dry_run)
            if tree.ledger.root.is_committed:
                raise UsageError(f"{id} cannot be resumed: it has committed")
            if not dry_run:
                await _stop_stranded(connection, run, order.decision)
                continue
        else:
            _check(tree, order)
            await _check_key(connection, run, order, dry_run)
        if dry_run:
            return decisions.foresee_resume(tree.ledger)
        if await _give(client, run, tree, order):
            break
    ledger = (tree := await at_rest(client, run)).ledger
    if ledger.root.resumed_by is None:
        if why := tree.outage or tree.unread.get(id):
            raise Unavailable(f"{id} may have been resumed; to find out, resume it again: {why}")
        decisions.check(ledger, order)
        raise UsageError(f"{id}: {(ledger.root.warnings or ['it was not resumed'])[-1]}")
    return ledger.root.resumed_by


async def _describe(client: Client, id: str, order: Order) -> WorkflowExecutionDescription:
    if (run := await describe(client, id)) is None:
        raise UnknownRun(
            f"Temporal has no history of a run called {id!r}, so there is nothing to "
            f"{order.decision.verb} from; check the id, or it has passed the retention period"
        )
    if names.JOURNAL not in run.raw_info.memo.fields and run.close_time is not None:
        raise UsageError(f"{id} closed before it had done anything; start a new run")
    if names.LINK in run.raw_info.memo.fields:
        raise UsageError(f"{id} is a child delegation; give this order to {run.root_id}")
    return run


def _check(tree: RunTree, order: Order) -> None:
    if tree.outage is not None:
        raise tree.outage
    if why := tree.unread.get(tree.history.run):
        raise Lost(why)
    if not tree.closed:
        tree.ledger.root.settled_at = None
    decisions.check(tree.ledger, order)


async def _check_key(
    connection: Connection, run: WorkflowExecutionDescription, order: Order, dry_run: bool
) -> None:
    for each in connection.hooks:
        await each.before_order(connection.temporal, run, order, dry_run)
    if (await run.memo_value(names.OPTIONS, {})).get("supersede") and not order.force:
        raise UsageError(
            f"{run.id} has a supersede key, so a newer run may have built on its work, which an "
            "undo would overwrite; if none has, force it"
        )


async def at_rest(client: Client, run: WorkflowExecutionDescription) -> RunTree:
    """Its tree, once no order of anyone's is being carried out."""
    while True:
        tree = await read_tree(client, run.id, run.run_id)
        if not tree.closed and tree.ledger.root.settled_at is not None:
            await until_closed(client.get_workflow_handle(run.id, run_id=run.run_id))
            continue
        is_stuck = unclean(tree.ledger, tree.ledger.root) and not _is_undoing(tree)
        if not tree.closed or is_stuck or not await _until_idle(client, tree):
            return tree
        if not _is_undoing(tree := await read_tree(client, run.id, run.run_id)):
            return tree


def _is_undoing(tree: RunTree) -> bool:
    effects = map(entry_status.effect, tree.ledger.owned(ActionEntry))
    return not {"undoing", "undo-due"}.isdisjoint(effects)


async def _until_idle(client: Client, tree: RunTree) -> bool:
    """False if the run has had no follow-up since it was read."""
    followed = tree.followed[tree.history.run]
    id = await follow_up_id(client, followed.run, followed.execution)
    if (follow_up := await describe(client, id)) is None or follow_up.status in orders.CUT_SHORT:
        return False
    try:
        await client.get_workflow_handle(id).execute_update(names.UNTIL_IDLE)
    except WorkflowUpdateFailedError:
        pass  # It has closed meanwhile.
    except RPCError as error:
        if not is_gone(error):
            raise
    return True


async def _give(
    client: Client, run: WorkflowExecutionDescription, tree: RunTree, order: Order
) -> bool:
    """From here on it is durable. False if another follow-up has finished since `tree` was read."""
    signal = (names.ORDER, order.plain())
    return await orders.follow_up(client, tree.followed[run.id], run.task_queue, signal=signal)


async def _new_run(
    connection: Connection,
    run: WorkflowExecutionDescription,
    tree: RunTree,
    changes: dict[str, Any],
) -> NewRun:
    client, changes, root = connection.temporal, dict(changes), tree.ledger.root
    id, input = changes.pop("id", None) or names.fitted(f"{run.id}-resumed"), changes.pop("input")
    if input is SAME_INPUT:
        if (first := await executions.first_input(client, run)) is None:
            raise UsageError(f"Temporal no longer has the input of {run.id}; give it again")
        input = first[0]
    keys = [key for key in run.raw_info.memo.fields if _is_carried(key)]
    memo = {key: await executions.first_memo(client, run, key) for key in keys}
    given = {name: value for name, value in changes.items() if value is not None}
    try:
        options = Options.model_validate(await run.memo_value(names.OPTIONS, {}) | given)
        input = to_jsonable_python(input)
    except ValueError as error:
        raise UsageError(f"cannot resume {run.id}: {describe_error(error)}") from None
    if (
        options.budget is not None and root.budget is not None
    ):  # To raise one limit keeps the other.
        options.budget = Budget.model_validate(root.budget.plain() | options.budget.plain())
    budget, spent = options.budget or root.budget, tree.ledger.spent(root, least=True)
    if budget is not None and budget.overshoot(spent) and root.verdict != "completed":
        amounts = " and ".join(f"{amount} {unit}" for unit, amount in spent.plain().items())
        raise UsageError(f"{run.id} has spent {amounts}, which carries over; give a larger budget")
    found = None if root.resumed_by else await describe(client, id)
    if found and (await found.memo_value(names.RESUMES, {})).get("run") != run.id:
        raise UsageError(f"the id {id!r} is in use; give the new run another")
    if fault := await ask_workers(client, run.task_queue, run.workflow_type, input):
        raise UsageError(fault)
    return NewRun(id=id, input=input, options=options, memo=memo)


def _is_carried(key: str) -> bool:
    is_ours = key.startswith(names.PREFIX) or key == names.OPTIONS
    return not is_ours or key in (names.A2A_ORIGIN, names.IDENTITY)


async def _stop_stranded(
    connection: Connection, run: WorkflowExecutionDescription, decision: Decision
) -> None:
    """Its follow-up finds this cancel in its history, and keeps what has completed."""
    client = connection.temporal
    cancel = CancelRequest(by=decision.by, note="it is to be resumed", door="resume", keep=True)
    with contextlib.suppress(RPCError):
        await client.get_workflow_handle(run.id, run_id=run.run_id).signal(
            names.CANCEL, cancel.plain()
        )
    for each in connection.hooks:
        await each.after_cancel(client, run, cancel)
    await orders.wind_down(connection, run.id, decision.by)
    until = time.monotonic() + _PATIENCE
    while _is_getting_clean(await at_rest(client, run)) and time.monotonic() < until:
        await asyncio.sleep(_GLANCE)


def _is_getting_clean(tree: RunTree) -> bool:
    """Whether the follow-up is still within the time that it gives what it has stopped."""
    ledger = tree.ledger
    return any(
        entry.unclean == recovery.UNSWEPT
        or (entry.live and (not entry.overdue or isinstance(entry, StepEntry)))
        for entry in unclean(ledger, ledger.root)
    )
