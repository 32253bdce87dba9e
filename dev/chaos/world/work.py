"""The record of one piece of work, and a server that keeps it for work done in other processes.

A step, an ACP agent or an MCP server connects, and sends `LABEL SECONDS`. A thread or an
`@effect` call adds its process id. It is then sent a word ten times a second. It counts as working
until its time is up or its connection closes, which for a process is when the last of its
descendants has gone.
"""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass, field
from typing import Self


@dataclass
class Work:
    label: str
    id: str | None = None
    """The task's id, where its side gives one."""
    began: float = field(default_factory=time.time)
    ended: float = math.inf
    completed: bool = False
    text: str = ""
    read_back: bool = False
    """A simulated agent was asked for the task after it had written something."""
    was_told: bool = False
    """A task with an id got a cancel."""
    pid: int | None = None
    """For a thread, an `@effect` call or a model's answer, its worker. Also for the next."""
    is_over_http: bool = False
    """It is an MCP call."""
    is_unanswered: bool = False
    """Its caller will never be sent an answer."""

    @property
    def goes_on(self) -> bool:
        return self.ended == math.inf

    def end(self, completed: bool = False) -> None:
        if self.goes_on:
            self.ended, self.completed = time.time(), completed


class WorkLog:
    def __init__(self, log: list[Work]) -> None:
        self._log = log

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._serve, "127.0.0.1")
        self.port: int = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            if not (order := (await reader.readline()).decode().split()):
                return
            self._log.append(work := Work(order[0], pid=int(order[2]) if order[2:] else None))
            talking = asyncio.create_task(self._talk(work, float(order[1]), writer))
            try:
                await reader.read()
            finally:
                talking.cancel()
                work.end()

    async def _talk(self, work: Work, seconds: float, writer: asyncio.StreamWriter) -> None:
        while time.time() < work.began + seconds:
            work.text += "word\n"
            writer.write(b"word\n")
            await asyncio.sleep(0.1 if seconds < math.inf else 3600)
        work.end(completed=True)
        writer.close()
