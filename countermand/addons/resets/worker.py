"""Finds and reads the history that a reset has cut off."""

import contextlib
from collections.abc import Callable
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.service import RPCError

from countermand.addons.resets import rules
from countermand.addons.resets.workflow import Resets
from countermand.client import listing_lag
from countermand.client.history import follow_ups
from countermand.client.history.reader import History
from countermand.client.history.tree import WAS_RESET, RunTree, read_child, read_tree
from countermand.client.queries import executions_between
from countermand.client.rpc import until_closed
from countermand.model import names, winddown
from countermand.model.entry import RunEntry
from countermand.model.ledger import Ledger
from countermand.model.messages import Handover
from countermand.model.reports import merge_child
from countermand.step.context import heartbeats
from countermand.worker.control import hand_over
from countermand.worker.state import WorkerHooks


class CutOffReader(WorkerHooks):
    run_hooks = (Resets,)

    def control_activities(self) -> list[Callable[..., Any]]:
        return [self.find_execution, self.read_cut_off]

    @activity.defn(name=names.FIND_EXECUTION)
    async def find_execution(self) -> str | None:
        return activity.info().workflow_run_id

    @activity.defn(name=names.READ_CUT_OFF)
    async def read_cut_off(self) -> dict[str, Any]:
        client, info = activity.client(), activity.info()
        with heartbeats():
            history = await History(client, info.workflow_id or "", info.workflow_run_id).read()
            return await hand_over(self.state, history, await read_cut_off(client, history))

    async def complete_ledger(self, client: Client, history: History, ledger: Ledger) -> None:
        await complete(client, history, ledger)


async def read_cut_off(client: Client, history: History) -> Handover:
    """What the execution before this one has left. Its follow-up, if it has one, is ended.

    If the store may yet give more of it, `history.outage` is set.
    """
    run, execution = history.run, await _predecessor(client, history)
    await until_closed(client.get_workflow_handle(run, run_id=execution))
    follow_up = next(reversed(await follow_ups.after(client, run, execution)), None)
    if follow_up is not None and follow_up.close_time is None:
        with contextlib.suppress(RPCError):
            await client.get_workflow_handle(follow_up.id).terminate(WAS_RESET)
    old = await read_tree(client, run, execution)
    await complete(client, old.history, old.ledger)
    await _open_children(client, old)
    history.outage = history.outage or old.outage or old.history.outage
    old.ledger.root.execution = execution
    # With a follow-up, an undo may have begun a moment ago.
    since = old.history.closed_at if follow_up is None else None
    return Handover(ledger=old.ledger.snapshot(), closed_at=since)


async def complete(client: Client, history: History, ledger: Ledger) -> None:
    """For a run that was reset, and has not taken over what that cut off."""
    if history.is_cut_off:
        old = await read_cut_off(client, history)
        rules.take_over(ledger, Ledger.restore(old.ledger), history.closed_at or 0)


async def _predecessor(client: Client, history: History) -> str:
    """It is the one that the reset was made from, unless that was an older one."""
    assert history.reset_from is not None
    this = await client.get_workflow_handle(history.run, run_id=history.execution).describe()
    base = await client.get_workflow_handle(history.run, run_id=history.reset_from).describe()
    found = (base.start_time, base.run_id)
    # To miss one in between would be to leave all its work standing, and read clean.
    await listing_lag.until_execution_is_listed(client, this.run_id)
    async for other in executions_between(client, history.run, base.start_time, this.start_time):
        if found[0] < other.start_time < this.start_time:
            found = (other.start_time, other.run_id)
    return found[1]


async def _open_children(client: Client, old: RunTree) -> None:
    """Completed child delegations are cut off too, and only they have their undos' values."""
    for child in old.ledger.subtree(old.ledger.root)[1:]:
        if isinstance(child, RunEntry) and child.on_cancel != "detach":
            if winddown.can_be_adopted(child) and (below := await read_child(client, child)):
                old.outage = old.outage or below.outage
                merge_child(old.ledger, below.ledger.snapshot())
            child.provisional = True
