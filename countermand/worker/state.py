"""What one worker knows and holds in memory, for all the task queues that it polls."""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, ClassVar

from temporalio.client import Client

from countermand.agents.processes import worker_records
from countermand.client.history.reader import History
from countermand.client.history.tree import RunTree
from countermand.model import names
from countermand.model.ledger import Ledger
from countermand.model.lineage import RootRun
from countermand.model.messages import Batch
from countermand.model.unseen import WorkerName
from countermand.saga.run import RunHooks
from countermand.settings.config import Config
from countermand.worker.registry import Registry
from countermand.worker.reports import ReportBuffers
from countermand.worker.tasks.batch import OpenBatch
from countermand.worker.tasks.early_stops import EarlyStops
from countermand.worker.tasks.pool import AgentPool
from countermand.worker.tasks.sessions import SessionKeeper
from countermand.worker.tasks.watches import Watches
from countermand.worker.witness import Witness

_CATCH_UP = 3.0

_numbers = itertools.count()


class WorkerHooks:
    """Where an add-on takes part in a worker. Each worker has an instance of its own."""

    run_hooks: ClassVar[Sequence[type[RunHooks]]] = ()
    workflows: ClassVar[Sequence[type]] = ()
    """Served on the runs' own task queue."""
    control_workflows: ClassVar[Sequence[type]] = ()

    def __init__(self, state: "WorkerState") -> None:
        self.state = state

    def control_activities(self) -> list[Callable[..., Any]]:
        return []

    def watch_activities(self) -> list[Callable[..., Any]]:
        """Those that wait on others for long."""
        return []

    async def catch_up(self) -> None:
        """The worker takes no work until this has returned, or has had a few seconds."""

    async def keep_current(self) -> None:
        """It runs for as long as the worker does."""

    def task_failed(self, run: str, execution: str) -> None:
        """A workflow task has failed on this worker. The workflow need not be one of ours."""

    async def refuse_send(self, root: RootRun, agent: str) -> str | None:
        """Why a run in this tree may not send that agent a message."""
        return None

    async def before_follow_up(self, client: Client, run: str, execution: str | None) -> None:
        """A follow-up is about to take this run's ledger over, and may change it."""

    async def complete_ledger(self, client: Client, history: History, ledger: Ledger) -> None:
        """Add what a run had started, and its own history does not show."""

    async def stop_without_store(self, client: Client, known: RunTree) -> None:
        """Nobody can take this ledger over for now, and its agents must not wait for that."""


class WorkerState:
    def __init__(
        self,
        client: Client,
        task_queue: str,
        config: Config,
        agents: AgentPool,
        hooks: Iterable[type[WorkerHooks]],
    ) -> None:
        self.client, self.task_queue, self.config = client, task_queue, config
        self.host = host = config.host or socket.gethostname()
        self.is_versioned = False
        self.agents = agents
        self.activities: dict[str | None, Callable[..., Any]] = {}
        """By name, those that it serves on its own task queue."""
        self.name = WorkerName(host, worker_records.own_name(), f"{next(_numbers) % 2**16:04x}")
        self.own_queue = names.holder_queue(task_queue, str(self.name))
        self.witness = Witness()
        self.is_set_up = False
        self.registry = Registry(client)
        self.watches = Watches(client, self.own_queue)
        self.early_stops = EarlyStops()
        self.sessions = SessionKeeper(client)
        self.buffers = ReportBuffers(client)
        self.hooks: list[WorkerHooks] = []
        for each in hooks:  # One may look for another that comes before it.
            self.hooks.append(each(self))

    def open(self, batch: Batch) -> OpenBatch:
        return OpenBatch(batch, self.own_queue, self.agents, self.buffers)

    def task_failed(self, run: str, execution: str) -> None:
        for each in self.hooks:
            each.task_failed(run, execution)

    async def aclose(self) -> None:
        await asyncio.gather(self.early_stops.aclose(), self.sessions.aclose())
        await asyncio.gather(self.agents.aclose(), self.buffers.aclose())

    @contextlib.asynccontextmanager
    async def kept_current(self) -> AsyncIterator[None]:
        """Enter this before taking any work, some of which may have been cancelled already."""
        with contextlib.suppress(Exception):
            async with asyncio.timeout(_CATCH_UP):
                await asyncio.gather(*(each.catch_up() for each in self.hooks))
        tasks = [asyncio.create_task(each.keep_current()) for each in self.hooks]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
