"""Our side, each part in a process of its own: Temporal on disk, the workers and a gateway."""

import asyncio
import contextlib
import io
import json
import os
import random
import signal
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import countermand
from countermand.ops.local_server import LocalTemporal, free_port
from countermand.testing import local_temporal
from dev.chaos.program import delegations
from dev.chaos.relay import Relay
from dev.chaos.world.manners import SIMULATED
from dev.chaos.world.world import World

ROOT = Path(__file__).parents[2]
RELEASED = "eb02bf9"
"""The commit of version 0.1.0."""
DRAIN = 3
_TRIES = 30
_SERVER = (
    # Far cheaper than SQLite's default, and as safe against the death of a process.
    *("--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=NORMAL"),
    *("--dynamic-config-value", "limit.maxIDLength=255"),
    # A stranded run would otherwise wait up to ten minutes for its next try.
    *("--dynamic-config-value", 'history.workflowTaskRetryMaxInterval="5s"'),
)


def _lasting_port() -> int:
    """One below the range that outgoing connections draw from, so that it is free after a kill."""
    return free_port(random.SystemRandom().randrange(20_000, 30_000))


@dataclass(eq=False)
class Process:
    """A Python program that prints a line once it is up. Its fields count from its next start."""

    log: Path
    environment: dict[str, str]
    arguments: list[str]
    exits: list[str] = field(default_factory=list)
    """Each time that it was found to have ended unasked."""
    _process: asyncio.subprocess.Process | None = None

    async def start(self, **variables: str) -> None:
        for _ in range(_TRIES):  # It gives up while Temporal is down.
            with self.log.open("ab") as log:
                self._process = process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", *self.arguments),
                    cwd=ROOT,
                    env=self.environment | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
            if process.stdout and await process.stdout.readline():
                return
            await process.wait()
            await asyncio.sleep(1)
        raise countermand.Unavailable(f"{self.arguments[0]} does not start; see {self.log}")

    def send(self, number: signal.Signals) -> None:
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(number)

    async def end(self, how: signal.Signals = signal.SIGKILL) -> None:
        """One that is slow to drain is killed, as an orchestrator would do."""
        if (process := self._process) is None:
            return
        if process.returncode is not None:
            found = f"status {process.returncode} before {time.strftime('%X')}"
            self.exits.append(f"{self.log.stem} exited by itself, with {found}")
        self.send(how)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), 4 * DRAIN)
        self.send(signal.SIGKILL)
        await process.wait()
        self._process = None


@dataclass
class Fleet:
    folder: Path
    world: World
    size: int
    bug: str | None = None
    is_old: bool = False
    """Whether any worker is still of the released version."""
    workers: list[Process] = field(default_factory=list)
    relays: list[Relay] = field(default_factory=list)
    """Each worker reaches Temporal through its own."""

    async def __aenter__(self) -> Self:
        self._port, gateway_port = _lasting_port(), _lasting_port()
        self._temporal, self._stack = contextlib.AsyncExitStack(), contextlib.AsyncExitStack()
        config = self._write_config("countermand.yaml", self.world.settings())
        serve = ["countermand", "gateway", delegations.__name__, "--port", str(gateway_port)]
        self.gateway = Process(self.folder / "gateway.log", self._environment(self._port), serve)
        self.gateway_url = f"http://127.0.0.1:{gateway_port}/a2a/agents/planned"
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.kill_temporal)
            server = await self.start_temporal()
            self.client = await countermand.connect(
                await server.connect(), task_queue="countermand", config=config
            )
            for number in range(self.size):
                self.relays.append(await stack.enter_async_context(Relay(self._port)))
                self.workers.append(Process(self.folder / f"worker-{number + 1}.log", {}, []))
                (self._install_old if self.is_old else self.install)(number)
            async with asyncio.TaskGroup() as starting:
                for process in (*self.workers, self.gateway):
                    stack.push_async_callback(process.end)
                    starting.create_task(process.start())
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def install(self, number: int) -> None:
        """Make a worker run today's code."""
        worker = self.workers[number]
        worker.environment = self._environment(self.relays[number].port)
        worker.arguments = ["dev.chaos.worker", *filter(None, [self.bug])]

    def _install_old(self, number: int) -> None:
        archive = ["git", "archive", RELEASED, "countermand"]
        packed = subprocess.run(archive, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        with tarfile.open(fileobj=io.BytesIO(packed)) as files:
            files.extractall(self.folder / "released", filter="data")
        agents = {name: self.world.settings()[name] for name in (*SIMULATED, "coder")}
        for settings in agents.values():
            settings.pop("lost_task", None)
        worker = self.workers[number]
        worker.environment = self._environment(self.relays[number].port) | {
            "PYTHONPATH": f"{self.folder / 'released'}{os.pathsep}{ROOT}",
            "COUNTERMAND_CONFIG": str(self._write_config("released.yaml", agents)),
        }
        worker.arguments = ["countermand", "worker", delegations.__name__, "--json"]
        worker.arguments += ["--drain", str(DRAIN)]

    def _write_config(self, name: str, agents: object) -> Path:
        settings = {"agents": agents, "store": {"folder": "store"}, "sweep_every": 10}
        (path := self.folder / name).write_text(json.dumps(settings))
        return path

    def _environment(self, temporal: int) -> dict[str, str]:
        # Whatever Temporal the user has configured, this keeps to its own.
        foreign = ("TEMPORAL_", "COUNTERMAND_")
        return {k: v for k, v in os.environ.items() if not k.startswith(foreign)} | {
            "PYTHONPATH": str(ROOT),
            "PYTHONFAULTHANDLER": "1",
            "TMPDIR": str(self.folder),
            "TEMPORAL_ADDRESS": f"127.0.0.1:{temporal}",
            "TEMPORAL_CONFIG_FILE": os.devnull,
            "COUNTERMAND_CONFIG": str(self.folder / "countermand.yaml"),
            "COUNTERMAND_LOG_LEVEL": "warning",
            "BANK_URL": self.world.bank.url,
            "WORK_LOG_PORT": str(self.world.work_log.port),
        }

    async def start_temporal(self) -> LocalTemporal:
        database = self.folder / "temporal.db"
        server = await self._temporal.enter_async_context(
            local_temporal(port=self._port, ui_port=None, database=database, arguments=_SERVER)
        )
        self._temporal.callback(os.kill, server.pid, signal.SIGKILL)
        return server

    async def kill_temporal(self) -> None:
        await self._temporal.aclose()
