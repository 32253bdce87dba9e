"""Each contender's worker processes, and how the driver starts and cancels a tree on it."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from temporalio.client import Client, WorkflowFailureError

import countermand
from countermand.testing import SimulatedAgent
from dev.benchmarks.shapes import Node

OURS, TUNED, DEFAULT = "Countermand", "Temporal, tuned", "Temporal, default"
BUTTON = "Countermand, by Temporal's cancel"
DBOS, PLAIN = "DBOS, 10 ms poll", "asyncio, not durable"
LABELS = {"tenant": "acme"}


@dataclass
class Arena:
    temporal: Client
    server_pid: int
    server_metrics: str
    agent: SimulatedAgent
    folder: Path
    stack: contextlib.AsyncExitStack


@dataclass
class Started:
    id: str
    cancel: Callable[[], Awaitable[object]]
    settled: Callable[[], Awaitable[object]]


@dataclass
class Contender:
    name: str
    arena: Arena
    queue: str = field(default_factory=lambda: f"bench-{uuid.uuid4().hex[:8]}")
    workers: list[asyncio.subprocess.Process] = field(default_factory=list)

    async def add_worker(self) -> "Contender":
        raise NotImplementedError

    async def start(self, tree: Node) -> Started:
        raise NotImplementedError

    async def close(self) -> None:
        for worker in self.workers:
            with contextlib.suppress(ProcessLookupError):
                worker.kill()
            await worker.wait()

    async def spawn(self, *arguments: str) -> None:
        environment = {
            "TEMPORAL_ADDRESS": self.arena.temporal.service_client.config.target_host,
            "AGENT_URL": self.arena.agent.url,
        }
        with (self.arena.folder / f"{self.queue}.log").open("a") as log:
            worker = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", *arguments),
                env=os.environ | environment,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
            )
        self.workers.append(worker)
        self.arena.stack.push_async_callback(self.close)
        assert worker.stdout
        if not await worker.stdout.readline():
            raise RuntimeError(f"{self.name} did not start:\n{Path(log.name).read_text()}")


class Ours(Contender):
    """As it is shipped: logs, metrics, search attributes, labels and the sweep are all on."""

    async def add_worker(
        self, module: str = "dev.benchmarks.delegations", folder: str | None = "store"
    ) -> Contender:
        """With no `folder`, the store is the default one."""
        config = self.arena.folder / "countermand.yaml"
        agents = {"agent": {"a2a": self.arena.agent.url}}
        store = {"store": {"folder": folder}} if folder else {}
        config.write_text(json.dumps({"agents": agents, **store}))
        self.client = await countermand.connect(
            self.arena.temporal, task_queue=self.queue, config=config
        )
        options = ("--config", str(config), "--task-queue", self.queue, "--metrics", "127.0.0.1:0")
        await self.spawn("countermand", "worker", module, "--json", *options)
        return self

    async def start(self, tree: Node) -> Started:
        run = await self.client.start("fan", tree, labels=LABELS)

        async def settled() -> None:
            outcome = await run.outcome()
            if not outcome.clean or outcome.state == "failed":
                raise RuntimeError(f"the run did not end well: {outcome}")

        handle = self.client.temporal.get_workflow_handle(run.id)
        return Started(run.id, handle.cancel if self.name == BUTTON else run.cancel, settled)


class HandWritten(Contender):
    async def add_worker(self) -> Contender:
        tuning = "tuned" if self.name == TUNED else "default"
        await self.spawn("dev.benchmarks.rivals.temporal", self.queue, tuning)
        return self

    async def start(self, tree: Node) -> Started:
        run = await self.arena.temporal.start_workflow(
            "Fan", tree, id=uuid.uuid4().hex, task_queue=self.queue
        )

        async def settled() -> None:
            with contextlib.suppress(WorkflowFailureError):
                await run.result()

        return Started(run.id, run.cancel, settled)


class Piped(Contender):
    """Its process is stopped between its turns, so that its polling slows nobody else."""

    async def add_worker(self) -> Contender:
        module = "dbos_sqlite" if self.name == DBOS else "plain"
        await self.spawn(f"dev.benchmarks.rivals.{module}", str(self.arena.folder / "dbos.sqlite"))
        self.workers[0].send_signal(signal.SIGSTOP)
        return self

    async def start(self, tree: Node) -> Started:
        [worker] = self.workers

        async def say(value: object = None) -> None:
            assert worker.stdin
            worker.stdin.write(json.dumps(value).encode() + b"\n")

        async def settled() -> None:
            assert worker.stdout
            await worker.stdout.readline()
            asyncio.get_running_loop().call_later(0.05, worker.send_signal, signal.SIGSTOP)

        worker.send_signal(signal.SIGCONT)
        await say(tree)
        return Started("", say, settled)


KINDS = {
    OURS: Ours,
    BUTTON: Ours,
    TUNED: HandWritten,
    DEFAULT: HandWritten,
    DBOS: Piped,
    PLAIN: Piped,
}


async def enter(arena: Arena, name: str) -> Contender:
    return await KINDS[name](name, arena).add_worker()
