"""Our side, each part in a process of its own: Temporal on disk, the workers and a gateway."""

import asyncio
import contextlib
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from unittest.mock import patch

import countermand
from countermand.ops.local_server import LocalTemporal, free_port
from countermand.testing import local_temporal
from dev.chaos.program import adapter, delegations
from dev.chaos.relay import Relay
from dev.chaos.world.world import World
from dev.interop.environments import QUIET
from tests.upgrades import releases

ROOT = Path(__file__).parents[2]
RELEASED = "0.2.0"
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
    """A Python program that prints a line once it is up. Its fields count from its next start.

    Each start gets an empty disk of its own, as a new container does.
    """

    log: Path
    environment: dict[str, str]
    arguments: list[str]
    exits: list[str] = field(default_factory=list)
    """Each time that it was found to have ended unasked."""
    absences: list[tuple[int, float, float]] = field(default_factory=list)
    """Its id, and from when until when it could not speak to Temporal. A death lasts for ever."""
    _process: asyncio.subprocess.Process | None = None

    async def start(self, **variables: str) -> None:
        shutil.rmtree(disk := self.log.with_suffix(".disk"), ignore_errors=True)
        variables["XDG_DATA_HOME"] = str(disk)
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
            while process.stdout and (line := await process.stdout.readline()):
                # While Temporal is down, the SDK's core logs there, and `--json` gives an error.
                if b"temporalio_" not in line and not line.startswith(b'{"error"'):
                    return
            await process.wait()
            await asyncio.sleep(1)
        raise countermand.Unavailable(f"{self.arguments[0]} does not start; see {self.log}")

    @contextlib.contextmanager
    def silenced(self) -> Iterator[None]:
        """It may be restarted meanwhile."""
        began, before = time.time(), self._process
        yield
        pids = {each.pid for each in (before, self._process) if each is not None}
        self.absences += [(pid, began, time.time()) for pid in pids]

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
        self.absences.append((process.pid, time.time(), math.inf))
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
    """Whether the workers and the gateway are still of the released version."""
    has_folder: bool = False
    """Whether the config names a folder for the store. Otherwise no two processes share a disk."""
    frameworks: Sequence[str] = ()
    upgraded_at: float = 0
    """A time at which the last old worker had stopped, and no new one had started."""
    workers: list[Process] = field(default_factory=list)
    relays: list[Relay] = field(default_factory=list)
    """Each worker reaches Temporal through its own."""

    async def __aenter__(self) -> Self:
        self._port, gateway_port = _lasting_port(), _lasting_port()
        self._temporal, self._stack = contextlib.AsyncExitStack(), contextlib.AsyncExitStack()
        config = self._write_config()
        serve = ["countermand", "gateway", delegations.__name__, "--port", str(gateway_port)]
        self.gateway = Process(self.folder / "gateway.log", {}, serve)
        self.gateway_url = f"http://127.0.0.1:{gateway_port}/a2a/agents/planned"
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(
                patch.dict(os.environ, XDG_DATA_HOME=str(self.folder / "client.disk"))
            )
            stack.push_async_callback(self.kill_temporal)
            server = await self.start_temporal()
            self.client = await countermand.connect(
                await server.connect(), task_queue="countermand", config=config
            )
            for number in range(self.size):
                self.relays.append(await stack.enter_async_context(Relay(self._port)))
                self.workers.append(Process(self.folder / f"worker-{number + 1}.log", {}, []))
            self._install()
            async with asyncio.TaskGroup() as starting:
                for process in (*self.workers, self.gateway):
                    stack.push_async_callback(process.end)
                    starting.create_task(process.start())
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def upgrade(self) -> None:
        """Stop the released version, and only then start today's code."""
        processes = (*self.workers, self.gateway)
        await asyncio.gather(*(process.end(signal.SIGTERM) for process in processes))
        self.is_old, self.upgraded_at = False, time.time()
        self._write_config()
        self._install()
        await asyncio.gather(*(process.start() for process in processes))

    def _write_config(self) -> Path:
        agents = self.world.settings()
        if self.is_old:  # It refuses a key that it does not know.
            del agents["tools"]["stateless"], agents["tools"]["undo_after_error"]
            del agents["old-era"], agents["new-era"]
        settings = {"agents": agents, "sweep_every": 10}
        settings |= {"store": {"folder": "store"}} if self.has_folder else {}
        (config := self.folder / "countermand.yaml").write_text(json.dumps(settings))
        return config

    def _install(self) -> None:
        arguments, code = ["dev.chaos.worker", *filter(None, [self.bug])], {}
        if self.is_old:
            released = releases.extract(RELEASED, self.folder / "released")
            code = {"PYTHONPATH": f"{released}{os.pathsep}{ROOT}"}
            arguments = ["countermand", "worker", delegations.__name__, adapter.__name__]
            arguments += ["--json", "--drain", str(DRAIN)]
        self.gateway.environment = self._environment(self._port) | code
        for worker, relay in zip(self.workers, self.relays, strict=True):
            worker.environment, worker.arguments = self._environment(relay.port) | code, arguments

    def _environment(self, temporal: int) -> dict[str, str]:
        # Whatever Temporal the user has configured, this keeps to its own.
        foreign = ("TEMPORAL_", "COUNTERMAND_", "OPENAI_", "LANGSMITH_", "LANGCHAIN_")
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
            "FRAMEWORKS": " ".join(self.frameworks),
            "OPENAI_BASE_URL": f"{self.world.model.url}/v1",
            **QUIET,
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
