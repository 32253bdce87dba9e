"""A test's handle on the simulated agent: the command that runs it, and its own log."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any


class SimulatedACPAgent:
    """`arguments` are steps and switches. Every process that runs `command` writes to `log`.

    `python -m countermand.testing.acp --help` lists them.

        coder = SimulatedACPAgent(tmp_path / "log", "--on-cancel", "ignore", "hang")
        ...  # start a run, with the agent {"acp": coder.command}
        await coder.reached("hang")
        await run.cancel()
        await run.outcome()
        assert coder.received("session/cancel") and not coder.alive()
    """

    def __init__(self, log: Path | str, *arguments: str) -> None:
        self.log = Path(log).absolute()
        self.command = [sys.executable, "-m", __package__, "--log", str(self.log), *arguments]

    def events(self, kind: str | None = None) -> list[dict[str, Any]]:
        """The log so far: `started`, `received`, `sent`, `step`, `spawned`, `eof`, `sigterm`."""
        # What follows the last line break is still being written.
        lines = self.log.read_bytes().split(b"\n")[:-1] if self.log.exists() else []
        return [entry for entry in map(json.loads, lines) if kind in (None, entry["event"])]

    def received(self, method: str | None) -> list[dict[str, Any]]:
        """The messages that it got with this method. `None` gives the responses to its requests."""
        messages = (entry["message"] for entry in self.events("received"))
        return [message for message in messages if message.get("method") == method]

    async def reached(self, step: str, times: int = 1) -> None:
        """Wait until a step of this name has begun so many times."""
        while sum(entry["name"] == step for entry in self.events("step")) < times:
            await asyncio.sleep(0.01)

    def alive(self) -> list[int]:
        """The ids of its processes, and of those that they left, which are still running."""
        import psutil  # The agent itself imports this module, and should start fast.

        found = []
        for entry in self.events("started") + self.events("spawned"):
            try:
                if psutil.Process(entry["pid"]).status() != psutil.STATUS_ZOMBIE:
                    found.append(entry["pid"])
            except psutil.NoSuchProcess:
                continue
        return found
