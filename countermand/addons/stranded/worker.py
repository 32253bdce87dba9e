"""A worker's part in stopping the children of a run that cannot."""

import asyncio
import logging

from temporalio.client import Client

from countermand.addons.stranded import lost_versions
from countermand.addons.stranded.client import stop_children, stop_if_stranded
from countermand.addons.stranded.workflow import StopStranded
from countermand.client import rpc
from countermand.client.history.tree import RunTree
from countermand.client.repairs import orphans
from countermand.model.errors import describe
from countermand.worker.state import WorkerHooks, WorkerState

logger = logging.getLogger(__name__)


class StrandedRuns(WorkerHooks):
    control_workflows = (StopStranded,)

    def __init__(self, state: WorkerState) -> None:
        super().__init__(state)
        self._failed: asyncio.Queue[tuple[str, str]] = asyncio.Queue()
        self._turns = asyncio.Semaphore(4)

    async def stop_without_store(self, client: Client, known: RunTree) -> None:
        await stop_children(client, known)

    def task_failed(self, run: str, execution: str) -> None:
        """The run may have a cancel that it cannot act on. The sweep would be a minute late."""
        self._failed.put_nowait((run, execution))

    async def keep_current(self) -> None:
        async with asyncio.TaskGroup() as checks:
            if self.state.is_versioned and self.state.config.sweep_every:
                checks.create_task(lost_versions.keep_looking(self.state))
            while True:
                checks.create_task(self._check(*await self._failed.get()))

    async def _check(self, id: str, execution: str) -> None:
        client = self.state.client
        try:
            async with self._turns:
                if (run := await rpc.describe(client, id, execution)) and orphans.is_ours(run):
                    await stop_if_stranded(client, id, execution)
        except Exception as error:
            fields = {"error": describe(error)}
            logger.warning("a stranded run was not read", extra={"fields": fields})
