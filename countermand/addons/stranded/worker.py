"""A worker's part in stopping the children of a run that cannot."""

import asyncio
import logging

from temporalio.client import Client, WorkflowExecutionDescription

from countermand.addons.stranded import lost_versions
from countermand.addons.stranded.client import stop_children, stop_if_stranded
from countermand.addons.stranded.workflow import StopStranded
from countermand.client import rpc
from countermand.client.history.tree import RunTree
from countermand.client.repairs import orphans
from countermand.model import names
from countermand.model.errors import describe
from countermand.worker.state import WorkerHooks, WorkerState

logger = logging.getLogger(__name__)


class StrandedRuns(WorkerHooks):
    control_workflows = (StopStranded,)

    def __init__(self, state: WorkerState) -> None:
        super().__init__(state)
        self._failed: asyncio.Queue[tuple[str, str]] = asyncio.Queue()
        self._turns = asyncio.Semaphore(4)
        self._signaled: set[str] = set()
        """Once each, or a task that always times out before it fails would fill its history."""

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
                run = await rpc.describe(client, id, execution)
                if run is None or not orphans.is_ours(run):
                    return
                if not await stop_if_stranded(client, id, execution):
                    await self._have_failure_recorded(run)
        except Exception as error:
            fields = {"error": describe(error)}
            logger.warning("a stranded run was not read", extra={"fields": fields})

    async def _have_failure_recorded(self, run: WorkflowExecutionDescription) -> None:
        """History tells only of a task's first attempt, which may have died with its worker.

        Any new event makes the next attempt a first one again.
        """
        if run.raw_description.pending_workflow_task.attempt <= 1 or run.run_id in self._signaled:
            return
        handle = self.state.client.get_workflow_handle(run.id, run_id=run.run_id)
        await handle.signal(names.REPORTS, [])
        self._signaled.add(run.run_id)
