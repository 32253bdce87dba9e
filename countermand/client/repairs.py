"""Hands a closed run to its follow-up, and passes an operator's repairs on to it."""

import contextlib
from typing import Literal

from temporalio import client as temporal
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from countermand.client.connection import Connection
from countermand.client.history import History
from countermand.client.queries import can_match, quoted
from countermand.client.read_tree import read_follow_up, read_tree
from countermand.client.rpc import follow_up_id, is_gone
from countermand.model import names, recovery
from countermand.model.errors import UsageError, clip
from countermand.model.ledger import Ledger
from countermand.model.markdown import code
from countermand.model.messages import Execution, Repair
from countermand.model.outcome import unclean


async def follow_up(client: temporal.Client, run: Execution, task_queue: str) -> bool:
    """Start the one follow-up that a run can have. False if it has been started before."""
    try:
        await client.start_workflow(
            names.FOLLOW_UP,
            run.plain(),
            id=await follow_up_id(client, run.run, run.execution),
            task_queue=task_queue,
            id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
            static_summary=f"what {code(run.run, 100)} left behind",
        )
    except WorkflowAlreadyStartedError:
        return False
    return True


async def past_retention(client: temporal.Client, run: str) -> tuple[Ledger, str] | None:
    """The ledger and execution of a run that is past retention, from its follow-up."""
    prefixes = (names.follow_up_id(run, ""), names.long_follow_up_id(run, ""))
    narrowed = " OR ".join(f"WorkflowId STARTS_WITH {quoted(each)}" for each in prefixes)
    query = narrowed if can_match(run) else f"WorkflowType = '{names.FOLLOW_UP}'"
    async for found in client.list_workflows(query):
        start, _, execution = found.id.rpartition("/")
        if f"{start}/" in prefixes and (ledger := await read_follow_up(History(client, found.id))):
            return ledger, execution
    return None


async def order(
    client: Connection,
    run: str,
    action: Literal["retry", "resolve"],
    path: str | None,
    by: str | None = None,
    note: str | None = None,
) -> None:
    """Give the order to the follow-up that owns each entry, and wait until it has been done."""
    if action == "resolve" and not (note and note.strip()):
        raise UsageError("say in the note what was done by hand")
    ledger, executions = await _closed(client.temporal, run)
    if action == "retry" or path is None:
        entries = recovery.to_retry(ledger, path)
    else:
        entries = recovery.to_resolve(ledger, path)
    # With nothing named, the root's follow-up still asks every unconfirmed child again.
    for owner in dict.fromkeys([entry.owner for entry in entries] + [run] * (path is None)):
        if owner not in executions:
            raise UsageError(f"give this order to the run that it belongs to, {owner}")
        execution = Execution(run=owner, execution=executions[owner])
        with contextlib.suppress(RPCError):  # Past retention, there is only the follow-up.
            closed = await client.temporal.get_workflow_handle(owner).describe()
            if closed.close_time is None:
                raise UsageError(f"{owner} has not settled yet; wait for it with `show --wait`")
            if unclean(ledger, ledger.root):
                await follow_up(client.temporal, execution, closed.task_queue)
        keys = [entry.key for entry in entries if entry.owner == owner]
        repair = Repair(action=action, keys=keys, by=by and clip(by, 200), note=note and clip(note))
        id = await follow_up_id(client.temporal, owner, execution.execution)
        handle = client.temporal.get_workflow_handle(id)
        try:
            await handle.execute_update(names.REPAIR, repair.plain())
        except RPCError as error:
            if not is_gone(error):  # A follow-up closes only when there is nothing left to mend.
                raise


async def _closed(client: temporal.Client, run: str) -> tuple[Ledger, dict[str, str]]:
    try:
        known = await read_tree(client, run)
    except RPCError as error:
        if is_gone(error) and (left := await past_retention(client, run)):
            return left[0], {run: left[1]}
        raise
    if not known.closed:
        raise UsageError(f"{run} has not settled yet; wait for it with `countermand show --wait`")
    return known.ledger, known.executions
