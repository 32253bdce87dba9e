"""Cancels all the runs that a selector matches, and blocks those that start later."""

import asyncio
import json
import math
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import Field, ValidationError
from temporalio import client as temporal
from temporalio.client import WorkflowExecution, WorkflowExecutionStatus
from temporalio.service import RPCError

from countermand.addons.bulk import blocks, selectors
from countermand.addons.bulk.rules import Block, BulkCancel, Selector
from countermand.addons.feed import client as feed
from countermand.addons.feed.rules import FeedEntry
from countermand.client import listing_lag
from countermand.client.cancels import status_of
from countermand.client.connection import Connection
from countermand.client.history.outcomes import but_for_its_result
from countermand.client.rpc import in_parallel, is_gone, until_closed
from countermand.client.run import Run
from countermand.model import limits, names
from countermand.model.entry_status import State
from countermand.model.errors import UsageError, describe
from countermand.model.messages import CancelRequest, Standing
from countermand.model.values import Open, Record
from countermand.model.views.forecast import Forecast
from countermand.saga import priorities

_MOST_BLOCKS = 200
_AT_ONCE = 24
_TURN = 0.5
"""A run keeps its turn until it has closed, or for this long. Workflow tasks that queued for a
second would each lose their worker's cache, and be replayed."""

Progress = Callable[[int, int], object]


class Answered(Record):
    id: str
    answer: Standing


class Foreseen(Forecast):
    id: str


class Settled(Record):
    id: str
    state: Open[State]
    clean: bool


class BulkReceipt(Record):
    """What `cancel_all` gives. Each of `runs` has an `id`, and an `answer` or, after a wait, its
    `state` and `clean`.
    """

    clean: bool | None = Field(default=None, exclude_if=lambda value: value is None)
    runs: list[Answered | Foreseen | Settled]


def selector_of(labels: Mapping[str, str] | None, **others: Any) -> Selector:
    try:
        return Selector.model_validate({"labels": labels or {}, **others})
    except ValidationError as error:
        why = describe(error).replace("Value error, ", "")
        raise UsageError(f"the selector is refused: {why}") from None


async def cancel_all(
    client: Connection,
    order: BulkCancel,
    *,
    block: bool = False,
    wait: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> BulkReceipt:
    order.time = math.inf
    await selectors.check_spelling(client, order)
    if dry_run:
        return await _foresee(client, order)
    if block:
        await _block(client, order)
    order.blocks = block
    id, order.time = await _record(client.temporal, order)
    await write_to_feed(client.temporal, order)
    try:
        patience = None if wait else listing_lag.PATIENCE
        await listing_lag.catch_up(client.temporal, id, patience, order.window)
    except TimeoutError:
        raise listing_lag.ListingBehind(
            "the cancel is recorded and goes on, but Temporal's listing is too far behind to say "
            "which runs match; repeat it later for the list"
        ) from None
    if wait:
        return await _wait(client, order, progress)
    runs = await selectors.covered(client.temporal, order, closed_too=True)
    return BulkReceipt(runs=[Answered(id=r.id, answer=await _answer(r, order)) for r in runs])


async def write_to_feed(client: temporal.Client, order: BulkCancel) -> None:
    if order.is_for_feed:
        await feed.write(
            client, order.task_queue, FeedEntry(reason=order.reason, bulk=order.plain())
        )


async def unblock(client: Connection, selector: Selector) -> None:
    standing = await blocks.BlockReader(client.temporal, client.task_queue).read()
    if not any(block.selector == selector for block in standing):
        known = "; ".join(str(block.selector) for block in standing[:20]) or "none"
        raise UsageError(f"there is no block on {selector} (the blocks are: {known})")
    await blocks.change(client.temporal, client.task_queue, Block(selector=selector))
    await asyncio.sleep(limits.BLOCK_DELAY)


async def _block(client: Connection, order: BulkCancel) -> None:
    if len(await blocks.BlockReader(client.temporal, client.task_queue).read()) >= _MOST_BLOCKS:
        raise UsageError(f"{_MOST_BLOCKS} blocks are in force; lift some with `unblock`")
    block = Block(selector=order.selector, reason=order.reason)
    await blocks.change(client.temporal, client.task_queue, block)


async def _record(client: temporal.Client, order: BulkCancel) -> tuple[str, float]:
    """From here on it is durable. Gives its workflow's id, and the time by Temporal's clock."""
    recorded = await client.start_workflow(
        names.BULK_CANCEL,
        order.model_copy(update={"time": 0}).plain(),
        id=f"{names.BULK_CANCEL}/{uuid.uuid4()}",
        task_queue=names.control_queue(order.task_queue),
        priority=priorities.of(order.selector.principal, urgent=True),
    )
    return recorded.id, (await recorded.describe()).start_time.timestamp()


async def _answer(run: WorkflowExecution, order: BulkCancel) -> Standing:
    status = await status_of(run)
    if status.canceled_at is not None and status.canceled_at < order.time:
        return "already-canceling"
    ended_otherwise = run.status not in (
        WorkflowExecutionStatus.RUNNING,
        WorkflowExecutionStatus.CANCELED,
    )
    return "too-late" if status.committed or ended_otherwise else "accepted"


async def _foresee(client: Connection, order: BulkCancel) -> BulkReceipt:
    async def foresee(run: WorkflowExecution) -> Foreseen:
        return Foreseen(id=run.id, **dict(await Run(client, run.id).forecast(keep=order.keep)))

    await listing_lag.catch_up_to_now(client.temporal)
    runs = await selectors.covered(client.temporal, order)
    return BulkReceipt(runs=[*await in_parallel(foresee, runs)])


async def _wait(client: Connection, order: BulkCancel, progress: Progress | None) -> BulkReceipt:
    """The list is read again once all have settled, until it has no more."""
    ids: dict[str, None] = {}
    settled: dict[str, Settled] = {}

    async def settle(id: str) -> None:
        outcome = await but_for_its_result(Run(client, id).outcome())
        settled[id] = Settled(id=id, state=outcome.state, clean=bool(outcome.clean))
        if progress is not None:
            progress(len(settled), len(ids))

    while True:
        found = await selectors.covered(client.temporal, order, closed_too=True, but=ids)
        if not found:
            runs = [settled[id] for id in ids]
            return BulkReceipt(clean=all(run.clean for run in runs), runs=[*runs])
        ids |= {run.id: None for run in found}
        await in_parallel(settle, [run.id for run in found])


async def carry_out(client: temporal.Client, order: BulkCancel, progress: Progress) -> None:
    """Record the cancel in each open run that it covers. It is safe to repeat."""
    request = CancelRequest.read(
        {**order.reason.plain(), "door": order.door, "selector": str(order.selector)}
    )
    request.in_feed, request.keep = order.is_for_feed, order.keep
    runs = [
        run
        for run in await selectors.covered(client, order)
        if (await status_of(run)).state != "canceling"
    ]
    done = 0

    async def cancel(run: WorkflowExecution) -> None:
        nonlocal done
        handle = client.get_workflow_handle(run.id)
        try:
            await handle.cancel(reason=json.dumps(request.plain()))
            if len(runs) > _AT_ONCE:
                await asyncio.wait_for(until_closed(handle), _TURN)
        except TimeoutError:
            pass
        except RPCError as error:
            if not is_gone(error):
                raise
        progress(done := done + 1, len(runs))

    await in_parallel(cancel, runs, _AT_ONCE)
