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
from countermand.ops.local_server import free_port
from countermand.testing import SimulatedAgent
from dev import worker_commands
from dev.benchmarks.rivals import Missing, restate_server
from dev.benchmarks.shapes import Node, without_branches

OURS, TUNED, DEFAULT = "Countermand", "Temporal, tuned", "Temporal, default"
BUTTON = "Countermand, by Temporal's cancel"
COMMANDS, BATCHED = "Temporal, worker commands", "Temporal, worker commands, batched"
RESTATE, DBOS, PLAIN = "Restate", "DBOS, 10 ms poll", "asyncio, not durable"
DURABLE_RIVALS = (COMMANDS, BATCHED, RESTATE, DBOS, TUNED, DEFAULT)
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
        tuning = {TUNED: "tuned", DEFAULT: "default"}.get(self.name, "commands")
        if tuning == "commands" and not await worker_commands.are_on(self.arena.temporal):
            raise Missing("it needs server 1.32 or later; give `make` a CLI_DIR that has one")
        await self.spawn("dev.benchmarks.rivals.temporal", self.queue, tuning)
        return self

    async def start(self, tree: Node) -> Started:
        run = await self.arena.temporal.start_workflow(
            "Fan",
            args=[without_branches(tree), self.name == BATCHED],
            id=uuid.uuid4().hex,
            task_queue=self.queue,
        )

        async def settled() -> None:
            with contextlib.suppress(WorkflowFailureError):
                await run.result()

        return Started(run.id, run.cancel, settled)


class Restate(Contender):
    async def add_worker(self) -> Contender:
        await self.spawn("dev.benchmarks.rivals.restate_handlers", str(port := free_port()))
        serving = restate_server.serving(f"http://127.0.0.1:{port}", self.arena.folder)
        self.server = await self.arena.stack.enter_async_context(serving)
        return self

    async def start(self, tree: Node) -> Started:
        http, admin, ingress = self.server.http, self.server.admin, self.server.ingress
        async with http.post(
            f"{ingress}/Fan/run/send",
            json=without_branches(tree),
            headers={"idempotency-key": uuid.uuid4().hex},
            raise_for_status=True,
        ) as sent:
            id = (await sent.json())["invocationId"]

        async def cancel() -> None:
            async with http.patch(f"{admin}/invocations/{id}/cancel", raise_for_status=True) as ok:
                await ok.read()

        async def settled() -> None:
            async with http.get(f"{ingress}/restate/invocation/{id}/attach") as end:
                said = await end.text()
            if end.status != 409:
                raise RuntimeError(f"the run did not end as cancelled: {end.status} {said}")

        return Started(id, cancel, settled)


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
        await say(without_branches(tree))
        return Started("", say, settled)


KINDS = {
    OURS: Ours,
    BUTTON: Ours,
    COMMANDS: HandWritten,
    BATCHED: HandWritten,
    RESTATE: Restate,
    DBOS: Piped,
    TUNED: HandWritten,
    DEFAULT: HandWritten,
    PLAIN: Piped,
}
SHORT_NAMES = {
    "button": BUTTON,
    "commands": COMMANDS,
    "batched": BATCHED,
    "restate": RESTATE,
    "dbos": DBOS,
    "tuned": TUNED,
    "default": DEFAULT,
    "asyncio": PLAIN,
}


async def enter(arena: Arena, name: str) -> Contender:
    return await KINDS[name](name, arena).add_worker()
