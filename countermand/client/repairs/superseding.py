"""Sees to it that no undo of an older run lands after a newer one with its key has begun."""

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client.cancels import status_of
from countermand.client.history.tree import RunTree, read_run, read_tree
from countermand.client.repairs import orders
from countermand.client.rpc import describe, is_gone, until_closed
from countermand.model import names, recovery
from countermand.model.entry import RunEntry, only
from countermand.model.ledger import Ledger
from countermand.model.messages import Claim, Execution
from countermand.model.outcome import unclean


async def is_clean(client: Client, holder: Claim) -> bool:
    tree = await _read(client, holder)
    return tree is None or not unclean(tree.ledger, tree.ledger.root)


async def hold_undos(client: Client, holder: Claim, newer: str) -> None:
    """Tell each follow-up in the older run's tree: a parent's first, as it stops its children."""
    told: set[str] = set()
    while tree := await _read(client, holder):
        if (run := next((each for each in _in_debt(tree) if each not in told), None)) is None:
            return
        execution = Execution(run=run, execution=tree.executions[run])
        kept = await describe(client, run, execution.execution)
        if kept is not None and kept.close_time is None:
            await until_closed(client.get_workflow_handle(run, run_id=execution.execution))
            continue
        await orders.send(client, tree.followed.get(run, execution), names.SUPERSEDED, newer)
        told.add(run)


def _in_debt(tree: RunTree) -> list[str]:
    """The runs that own something unclean or are above it, outermost first."""
    ledger = tree.ledger
    faults = unclean(ledger, ledger.root)
    lines = (reversed((fault, *ledger.ancestors(fault))) for fault in faults)
    runs = (entry.run_id for line in lines for entry in only(RunEntry, line))
    return [run for run in dict.fromkeys(runs) if run in tree.executions]


async def _read(client: Client, holder: Claim) -> RunTree | None:
    """None if there is nothing of it left to undo."""
    latest = await describe(client, holder.run)
    is_it = latest is not None and holder.execution in (None, latest.raw_info.first_run_id)
    if latest is not None and is_it and (await status_of(latest)).clean:
        return None
    try:
        if holder.execution is None:
            tree: RunTree | None = await read_tree(client, holder.run)
        else:
            tree = await read_run(client, holder.run, holder.execution)
    except RPCError as error:
        if is_gone(error):
            return None
        raise
    if tree is not None and tree.outage is not None:
        raise tree.outage
    return tree


async def hold_if_keyed(client: Client, run: Execution, ledger: Ledger) -> None:
    """For a run that closed clean, and has late news. It has given its key up, to anyone."""
    root = await describe(client, run.run, run.execution)
    if root is not None and root.root_id not in (None, root.id):
        root = await describe(client, root.root_id or "")
    options = {} if root is None else await root.memo_value(names.OPTIONS, {})
    if isinstance(options, dict) and options.get("supersede"):
        recovery.supersede(ledger, "a newer run")
