"""Finds the root runs that a bulk cancel covers."""

import asyncio
import contextlib
import difflib
import time
from collections.abc import AsyncIterator, Container
from datetime import UTC, datetime, timedelta

from temporalio import client as temporal
from temporalio.client import WorkflowExecution
from temporalio.service import RPCError

from countermand.addons.bulk.rules import BulkCancel
from countermand.client import listing_lag
from countermand.client.connection import Connection
from countermand.client.history import executions
from countermand.client.history.reader import History
from countermand.client.listing import label_conditions, root_of
from countermand.client.queries import can_match, quoted
from countermand.client.repairs import orphans
from countermand.client.rpc import describe, in_parallel
from countermand.model import names, recovery
from countermand.model.errors import UsageError
from countermand.settings import visibility_reads

_CONTINUING = timedelta(minutes=1)
_SAMPLE = 200
_SPELLING_SECONDS = 10


async def covered(
    client: temporal.Client, order: BulkCancel, closed_too: bool = False, but: Container[str] = ()
) -> list[WorkflowExecution]:
    """The open runs. With `closed_too`, also those that have closed since the cancel."""
    found = {run.id: run async for run in _listed(client, order, closed_too) if run.id not in but}
    if (agent := order.selector.agent) is None:
        return [*found.values()]

    async def has_task(run: WorkflowExecution) -> bool:
        if (kept := await describe(client, run.id, run.run_id)) is None:
            return False
        moments = {order.time, order.time + order.window}
        return any([await _had_task(client, kept, agent, moment) for moment in moments])

    matches = await in_parallel(has_task, found.values())
    return [run for run, match in zip(found.values(), matches, strict=True) if match]


async def _had_task(
    client: temporal.Client, run: WorkflowExecution, agent: str, moment: float
) -> bool:
    """Judged by history, so that the cancel and its reply agree, however late either reads it."""
    history = History(client, run.id, await executions.earliest(client, run, since=moment))
    ledger = (await history.read(until=moment)).ledger
    for entry in ledger.subtree(ledger.root)[1:]:
        if entry.live and entry.kind == "agent" and entry.target == agent:
            return True
    for child in recovery.unsettled_children(ledger):
        below = await describe(client, child.run_id or "") if child.live else None
        if below is not None and await _had_task(client, below, agent, moment):
            return True
    return False


async def _listed(
    client: temporal.Client, order: BulkCancel, closed_too: bool, page_size: int = 500
) -> AsyncIterator[WorkflowExecution]:
    selector = order.selector
    conditions = [_roots(order.task_queue), *await label_conditions(client, selector.labels)]
    if selector.delegation is not None and can_match(selector.delegation):
        conditions.append(f"WorkflowType = {quoted(selector.delegation)}")
    # One query for each, so that a run which closes between two pages is in a later one.
    # A run that has just continued as new may be listed only by its previous execution.
    lately = (datetime.fromtimestamp(min(order.time, time.time()), UTC) - _CONTINUING).isoformat()
    states = ["ExecutionStatus = 'Running'"]
    states.append(f"ExecutionStatus = 'ContinuedAsNew' AND CloseTime >= '{lately}'")
    if closed_too:
        since = datetime.fromtimestamp(order.time, UTC).isoformat()
        states.append(
            f"ExecutionStatus NOT IN ('Running', 'ContinuedAsNew') AND CloseTime >= '{since}'"
        )
    for state in states:
        query = " AND ".join([*conditions, state])
        async for run in visibility_reads.workflows(client, query, page_size=page_size):
            is_root = orphans.is_ours(run) and names.LINK not in run.raw_info.memo.fields
            if not (is_root and order.covers(await root_of(run))):
                continue
            if not executions.has_continued(run):
                yield run
            elif (latest := await describe(client, run.id)) and (
                latest.close_time is None
                or (closed_too and latest.close_time.timestamp() >= order.time)
            ):
                yield latest


def _roots(task_queue: str) -> str:
    return f"TaskQueue = {quoted(task_queue)} AND WorkflowType NOT STARTS_WITH '{names.PREFIX}'"


async def check_spelling(client: Connection, order: BulkCancel) -> None:
    """A selector that is misspelt would match nothing, and seem to have worked."""
    agent, agents = order.selector.agent, client.config.agents
    if agent is not None and agents and agent not in agents:
        told = client.config.unknown_agent(agent)  # A gateway's caller is not shown the config.
        raise UsageError(f"there is no agent called {agent!r}" if order.reach else told)
    # A cancel and a block do not wait for a listing that is down. Their reply will say that it is.
    with contextlib.suppress(TimeoutError, RPCError):
        await asyncio.wait_for(_check_matches(client, order), _SPELLING_SECONDS)


async def _check_matches(client: Connection, order: BulkCancel) -> None:
    for pause in (0, listing_lag.USUAL):
        await asyncio.sleep(pause)
        async for _ in _listed(client.temporal, order, closed_too=False, page_size=10):
            return
    if order.selector.delegation is not None:
        await client.check(order.selector.delegation)
    await _check_keys(client, order)


async def _check_keys(client: Connection, order: BulkCancel) -> None:
    keys: set[str] = set()
    recent = client.temporal.list_workflows(_roots(order.task_queue), page_size=_SAMPLE)
    for run in await visibility_reads.next_page(recent):
        root = await root_of(run)
        keys |= root.labels.keys() if not order.reach or order.reach.includes(root) else set()
    for key in order.selector.labels.keys() - keys:
        for near in difflib.get_close_matches(key.lower(), keys, 1, 0.75):
            raise UsageError(f"no recent run has the label {key!r}; did you mean {near!r}?")
