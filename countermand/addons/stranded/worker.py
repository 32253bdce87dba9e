"""A worker's part in stopping the children of a run that cannot."""

import asyncio
import logging

from temporalio.client import Client

from countermand.addons.stranded.client import stop_children, stop_if_stranded
from countermand.addons.stranded.workflow import StopStranded
from countermand.client.history.tree import RunTree
from countermand.client.repairs import orphans
from countermand.model.errors import describe
from countermand.worker.state import WorkerHooks, WorkerState

_PAUSES = (0, 0.5, 2, 5)
"""A run that has just started takes a moment to be listed."""

logger = logging.getLogger(__name__)


class StrandedRuns(WorkerHooks):
    control_workflows = (StopStranded,)

    def __init__(self, state: WorkerState) -> None:
        super().__init__(state)
        self._failed: asyncio.Queue[str] = asyncio.Queue()
        self._turns = asyncio.Semaphore(4)

    async def stop_without_store(self, client: Client, known: RunTree) -> None:
        await stop_children(client, known)

    def task_failed(self, execution: str) -> None:
        """The run may have a cancel that it cannot act on. The sweep would be a minute late."""
        self._failed.put_nowait(execution)

    async def keep_current(self) -> None:
        async with asyncio.TaskGroup() as checks:
            while True:
                checks.create_task(self._check(await self._failed.get()))

    async def _check(self, execution: str) -> None:
        client = self.state.client
        try:
            for pause in _PAUSES:
                await asyncio.sleep(pause)
                async with self._turns:
                    async for run in client.list_workflows(f"RunId = '{execution}'"):
                        if orphans.is_ours(run):
                            await stop_if_stranded(client, run.id, execution)
                        return
        except Exception as error:
            fields = {"error": describe(error)}
            logger.warning("a stranded run was not read", extra={"fields": fields})
