"""A worker carries out bulk cancels, and keeps a copy of the blocks, which expires in seconds."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from temporalio import activity

from countermand.addons.bulk import client as bulk
from countermand.addons.bulk.blocks import BlockKeeper
from countermand.addons.bulk.rules import Block, BulkCancel, blocking
from countermand.addons.bulk.workflow import BlockCheck, Blocks, BulkCancelWorkflow, checks
from countermand.addons.feed.worker import FeedFollower
from countermand.client import listing_lag
from countermand.model import limits, names
from countermand.model.lineage import RootRun
from countermand.model.messages import CancelRequest
from countermand.step.context import heartbeats
from countermand.worker.registry import BULK_SECONDS, Announcement
from countermand.worker.state import WorkerHooks, WorkerState

_REFRESH = 1.0
_FEED_LAG = 0.05
_TELLS_FIRST = 5.0


class BulkCancels(WorkerHooks):
    run_hooks = (BlockCheck,)
    control_workflows = (BulkCancelWorkflow, Blocks)

    def __init__(self, state: WorkerState) -> None:
        super().__init__(state)
        next(each for each in state.hooks if isinstance(each, FeedFollower)).on_bulk = self._heard
        self._keeper = BlockKeeper(state.client, state.task_queue)
        self._orders: list[BulkCancel] = []
        self._blocks: list[Block] = []
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    def control_activities(self) -> list[Callable[..., Any]]:
        return [self.cancel_matching, self.check]

    @activity.defn(name=names.CANCEL_MATCHING)
    async def cancel_matching(self, given: dict[str, Any]) -> None:
        client, order, progress = activity.client(), BulkCancel.model_validate(given), ["listing"]

        def note(done: int, total: int) -> None:
            progress[0] = f"{done} of {total} runs have the cancel"

        with heartbeats(progress):
            await bulk.write_to_feed(client, order)  # Its caller may have died first.
            await asyncio.sleep(_FEED_LAG)
            await self.state.early_stops.until_done(_TELLS_FIRST)
            if not await listing_lag.is_listed(client, own := activity.info().workflow_id or ""):
                await bulk.carry_out(client, order, note)  # Those that are listed need not wait.
                await listing_lag.until_listed(client, own)
            await bulk.carry_out(client, order, note)

    def _heard(self, given: dict[str, Any]) -> None:
        order = BulkCancel.model_validate(given)
        self._orders = [*self._recent_orders(), order]
        cancel = Announcement(reason=order.reason, time=order.time)
        self.state.registry.announce_to_trees(cancel, order.covers)

    def _recent_orders(self) -> list[BulkCancel]:
        return [each for each in self._orders if each.time > time.time() - BULK_SECONDS]

    # Blocks.

    def may_begin(self, root: RootRun) -> bool:
        """False if the run is blocked, or if this copy is too old to say."""
        return self._is_newer_than(limits.BLOCK_DELAY) and self._cancel_for(root) is None

    @activity.defn(name=names.CHECK_BLOCKS)
    async def check(self, root: dict[str, Any]) -> dict[str, Any] | None:
        await self.refresh()
        cancel = self._cancel_for(RootRun.model_validate(root))
        return cancel.plain() if cancel else None

    async def refuse_send(self, root: RootRun, agent: str) -> str | None:
        await self.refresh()
        block = blocking(self._blocks, root, agent)
        return f"sends are blocked for {block.selector}" if block else None

    async def catch_up(self) -> None:
        await self.refresh()

    async def refresh(self, older_than: float = limits.BLOCK_DELAY) -> None:
        if not self._is_newer_than(older_than):
            async with self._reading:
                if not self._is_newer_than(older_than):
                    began = time.monotonic()
                    self._blocks, self._read_at = await self._keeper.read(), began

    async def keep_current(self) -> None:
        served = checks[self.state.client.namespace, self.state.task_queue]
        served.append(self.may_begin)
        try:
            while True:
                await asyncio.sleep(_REFRESH)
                with contextlib.suppress(Exception):  # The copy expires, and whoever needs it asks.
                    await self.refresh(0)
                    async with self._reading:
                        await self._keeper.mend()
        finally:
            served.remove(self.may_begin)

    def _is_newer_than(self, seconds: float) -> bool:
        return time.monotonic() - self._read_at < seconds

    def _cancel_for(self, root: RootRun) -> CancelRequest | None:
        orders = (each for each in self._recent_orders() if each.covers(root))
        order = blocking(self._blocks, root) or next(orders, None)
        if order is None or order.reason is None:
            return None
        return CancelRequest(**dict(order.reason), selector=str(order.selector))
