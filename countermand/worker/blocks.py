"""A worker's copy of its task queue's blocks. Setting one waits until every copy has expired."""

import asyncio
import contextlib
import math
import time
from typing import Any

from temporalio import activity
from temporalio.client import Client

from countermand.addons.bulk import rules as bulk
from countermand.addons.bulk.blocks import BlockKeeper
from countermand.addons.bulk.rules import Block
from countermand.model import limits, names
from countermand.model.lineage import RootRun
from countermand.model.messages import CancelRequest
from countermand.worker.registry import Registry

_REFRESH = 1.0


class KnownBlocks:
    def __init__(self, client: Client, task_queue: str, registry: Registry) -> None:
        self._keeper = BlockKeeper(client, task_queue)
        self._registry = registry
        self._blocks: list[Block] = []
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    def may_begin(self, root: RootRun) -> bool:
        """False if the run is blocked, or if this copy is too old to say."""
        return self._is_newer_than(limits.BLOCK_DELAY) and self._cancel_for(root) is None

    @activity.defn(name=names.CHECK_BLOCKS)
    async def check(self, root: dict[str, Any]) -> dict[str, Any] | None:
        await self.refresh()
        cancel = self._cancel_for(RootRun.model_validate(root))
        return cancel.plain() if cancel else None

    async def on_sends(self, root: RootRun, agent: str) -> Block | None:
        await self.refresh()
        return bulk.blocking(self._blocks, root, agent)

    async def refresh(self, older_than: float = limits.BLOCK_DELAY) -> None:
        if not self._is_newer_than(older_than):
            async with self._reading:
                if not self._is_newer_than(older_than):
                    began = time.monotonic()
                    self._blocks, self._read_at = await self._keeper.read(), began

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH)
            with contextlib.suppress(Exception):  # The copy expires, and whoever needs it asks.
                await self.refresh(0)
                async with self._reading:
                    await self._keeper.mend()

    def _is_newer_than(self, seconds: float) -> bool:
        return time.monotonic() - self._read_at < seconds

    def _cancel_for(self, root: RootRun) -> CancelRequest | None:
        order = bulk.blocking(self._blocks, root) or self._registry.bulk_cancel_of(root)
        if order is None or order.reason is None:
            return None
        return CancelRequest(**dict(order.reason), selector=str(order.selector))
