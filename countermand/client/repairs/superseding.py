"""Sees to it that no undo of an older run lands after a newer one with its key has begun."""

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client.cancels import status_of
from countermand.client.history.tree import RunTree, read_run, read_tree
from countermand.client.repairs import orders
from countermand.client.rpc import describe, describe_root, is_gone, until_closed
from countermand.model import names, recovery
from countermand.model.entry import RunEntry, only
from countermand.model.ledger import Ledger
from countermand.model.messages import Claim, Execution
from countermand.model.outcome import unclean


async def is_clean(client: Client, holder: Claim) -> bool:
    tree = await _read(client, holder.run, holder.execution)
    return tree is None or not unclean(tree.ledger, tree.ledger.root)


async def hold_undos(client: Client, older: str, first: str | None, newer: str) -> None:
    """Tell each follow-up in the older run's tree: a parent's first, as it stops its children."""
    told: set[str] = set()
    while tree := await _read(client, older, first):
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


async def _read(client: Client, run: str, first: str | None) -> RunTree | None:
    """None if there is nothing of it left to undo."""
    latest = await describe(client, run)
    is_it = latest is not None and first in (None, latest.raw_info.first_run_id)
    if latest is not None and is_it and (await status_of(latest)).clean:
        return None
    try:
        if first is None:
            tree: RunTree | None = await read_tree(client, run)
        else:
            tree = await read_run(client, run, first)
    except RPCError as error:
        if is_gone(error):
            return None
        raise
    if tree is not None and tree.outage is not None:
        raise tree.outage
    return tree


async def hold_if_keyed(client: Client, run: str, execution: str | None, ledger: Ledger) -> None:
    """For a run that closed clean, and has late news. It has given its key up, to anyone."""
    root = await describe_root(client, run, execution)
    options = {} if root is None else await root.memo_value(names.OPTIONS, {})
    if isinstance(options, dict) and (options.get("supersede") or options.get("conversation")):
        recovery.supersede(ledger, "a newer run")
