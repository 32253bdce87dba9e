"""What one worker knows and holds in memory, for all the task queues that it polls."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from temporalio import activity
from temporalio.client import Client

from countermand.addons.bulk import client as bulk
from countermand.addons.bulk import workflow as blocks
from countermand.addons.bulk.rules import BulkCancel
from countermand.client import listing_lag
from countermand.model import names
from countermand.step.context import heartbeats
from countermand.worker.blocks import KnownBlocks
from countermand.worker.early_stops import EarlyStops
from countermand.worker.registry import Registry
from countermand.worker.reports import ReportBuffers
from countermand.worker.tasks.pool import AgentPool
from countermand.worker.tasks.sessions import SessionKeeper
from countermand.worker.tasks.watches import Watches

_CATCH_UP = 3.0
_FEED_LAG = 0.05
_TELLS_FIRST = 5.0


class WorkerState:
    def __init__(self, client: Client, task_queue: str, host: str, agents: AgentPool) -> None:
        self._where = (client.namespace, task_queue)
        self.host = host
        self.agents = agents
        self.activities: dict[str | None, Callable[..., Any]] = {}
        """By name, those that it serves on its own task queue."""
        self.own_queue = names.holder_queue(task_queue, f"{host}-{uuid.uuid4().hex[:8]}")
        self.registry = Registry(client, task_queue)
        self.blocks = KnownBlocks(client, task_queue, self.registry)
        self.watches = Watches(client, self.own_queue)
        self.early_stops = EarlyStops()
        self.sessions = SessionKeeper(client)
        self.buffers = ReportBuffers(client)

    async def aclose(self) -> None:
        await asyncio.gather(self.early_stops.aclose(), self.sessions.aclose())
        await asyncio.gather(self.agents.aclose(), self.buffers.aclose())

    def control_activities(self) -> list[Callable[..., Any]]:
        return [
            self.blocks.check,
            self.cancel_matching,
            self.buffers.deliver,
        ]

    @contextlib.asynccontextmanager
    async def kept_current(self) -> AsyncIterator[None]:
        """Enter this before taking any work, some of which may have been cancelled already."""
        with contextlib.suppress(Exception):
            async with asyncio.timeout(_CATCH_UP):
                await asyncio.gather(self.registry.read_feed(wait=False), self.blocks.refresh())
        tasks = [*map(asyncio.create_task, (self.registry.follow_feed(), self.blocks.keep_fresh()))]
        blocks.checks[self._where].append(self.blocks.may_begin)
        try:
            yield
        finally:
            blocks.checks[self._where].remove(self.blocks.may_begin)
            for task in tasks:
                task.cancel()

    @activity.defn(name=names.CANCEL_MATCHING)
    async def cancel_matching(self, given: dict[str, Any]) -> None:
        client, order, progress = activity.client(), BulkCancel.model_validate(given), ["listing"]

        def note(done: int, total: int) -> None:
            progress[0] = f"{done} of {total} runs have the cancel"

        with heartbeats(progress):
            await bulk.write_to_feed(client, order)  # Its caller may have died first.
            await asyncio.sleep(_FEED_LAG)
            await self.early_stops.until_done(_TELLS_FIRST)
            if not await listing_lag.is_listed(client, own := activity.info().workflow_id or ""):
                await bulk.carry_out(client, order, note)  # Those that are listed need not wait.
                await listing_lag.until_listed(client, own)
            await bulk.carry_out(client, order, note)
