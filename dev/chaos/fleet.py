"""Our side, each part in a process of its own: Temporal on disk, the workers and a gateway."""

import asyncio
import contextlib
import json
import os
import random
import signal
import sys
from pathlib import Path
from typing import Self

import countermand
from countermand.ops.local_server import LocalTemporal, free_port
from countermand.testing import local_temporal
from dev.chaos.world import World

ROOT = Path(__file__).parents[2]
_TRIES = 20
# Far cheaper than SQLite's default, and as safe against the death of a process.
_DURABLE = ("--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=NORMAL")


def _lasting_port() -> int:
    """One below the range that outgoing connections draw from, so that it is free after a kill."""
    return free_port(random.SystemRandom().randrange(20_000, 30_000))


class Process:
    """A program that prints a line once it is up."""

    def __init__(self, log: Path, environment: dict[str, str], *arguments: str) -> None:
        self._log = log
        self._environment = environment
        self._arguments = arguments
        self._process: asyncio.subprocess.Process | None = None

    @property
    def exited(self) -> bool:
        return self._process is not None and self._process.returncode is not None

    async def start(self) -> None:
        for _ in range(_TRIES):  # It gives up while Temporal is down.
            with self._log.open("ab") as log:
                self._process = process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", *self._arguments),
                    cwd=ROOT,
                    env=self._environment,
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=log,
                )
            if process.stdout and await process.stdout.readline():
                return
            await process.wait()
            await asyncio.sleep(1)
        raise countermand.Unavailable(f"{self._arguments[0]} does not start; see {self._log}")

    def send(self, number: signal.Signals) -> None:
        if self._process is not None and not self.exited:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(number)

    async def kill(self) -> None:
        self.send(signal.SIGKILL)
        if self._process is not None:
            await self._process.wait()


class Fleet:
    client: countermand.Client

    def __init__(self, folder: Path, world: World, workers: int, without: list[str]) -> None:
        self._folder = folder
        self._port, gateway_port = _lasting_port(), _lasting_port()
        self._config = folder / "countermand.yaml"
        agents = {
            name: {"a2a": agent.url, "look_up_for": 3} for name, agent in world.agents.items()
        }
        settings = {"agents": agents, "store": {"folder": "store"}, "sweep_every": 10}
        self._config.write_text(json.dumps(settings))
        # Whatever Temporal the user has configured, this keeps to its own.
        foreign = ("TEMPORAL_", "COUNTERMAND_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)} | {
            "TEMPORAL_ADDRESS": f"127.0.0.1:{self._port}",
            "TEMPORAL_CONFIG_FILE": os.devnull,
            "COUNTERMAND_CONFIG": str(self._config),
            "BANK_URL": world.bank.url,
        }
        self.workers = [
            Process(folder / f"worker-{n + 1}.log", environment, "dev.chaos.worker", *without)
            for n in range(workers)
        ]
        serve = ("countermand", "gateway", "dev.chaos.delegations", "--port", str(gateway_port))
        self.gateway = Process(folder / "gateway.log", environment, *serve)
        self.gateway_url = f"http://127.0.0.1:{gateway_port}/a2a/agents/planned"
        self._temporal = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        try:
            server = await self.start_temporal()
            self.client = await countermand.connect(
                await server.connect(), task_queue="countermand", config=self._config
            )
            async with asyncio.TaskGroup() as starting:
                for process in (*self.workers, self.gateway):
                    starting.create_task(process.start())
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for process in (*self.workers, self.gateway):
            await process.kill()
        await self.kill_temporal()

    async def start_temporal(self) -> LocalTemporal:
        database = self._folder / "temporal.db"
        server = await self._temporal.enter_async_context(
            local_temporal(port=self._port, ui_port=None, database=database, arguments=_DURABLE)
        )
        self._temporal.callback(os.kill, server.pid, signal.SIGKILL)
        return server

    async def kill_temporal(self) -> None:
        await self._temporal.aclose()
