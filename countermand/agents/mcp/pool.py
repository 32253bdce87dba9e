"""Keeps connections to one server ready, since a process is slow to start.

One that has a session is handed out only once. Its successor is started ahead of the next run.
"""

import asyncio
from contextlib import suppress

from countermand.agents.mcp.connection import Connection, NoAnswer
from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.runtime.concurrency import cancel_all

_MOST_IDLE = 4
_SPARE_DELAY = 0.25
"""A process that starts would slow down the call which took the last one."""


class Pool:
    def __init__(self, settings: MCPSettings) -> None:
        self.has_sessions = False if settings.stateless else settings.is_a_command or None
        """Of a URL, that is not known before the first connection."""
        self._settings = settings
        self._is_old = False
        self._idle: list[Connection] = []
        self._spares: list[tuple[asyncio.Task[Connection], asyncio.Event]] = []
        self._closing: set[asyncio.Task[None]] = set()

    async def take(self) -> Connection:
        """One that has just listed its tools, and so is alive. Raises NoAnswer."""
        connection = await self._ready() or await self._listed(self._new())
        self.has_sessions, self._is_old = connection.has_session, not connection.is_stateless
        # The credentials in a process's environment may expire while it waits.
        if connection.process and connection.has_session and not self._settings.credentials:
            while len(self._spares) < self._settings.spares:
                is_wanted = asyncio.Event()
                self._spares.append((asyncio.create_task(self._spare(is_wanted)), is_wanted))
        return connection

    async def learn(self) -> None:
        """Find out whether the server `has_sessions`. Raises NoAnswer."""
        self._keep_idle(await self.take())

    def give_back(self, connection: Connection) -> None:
        if connection.has_session or (connection.process and self._settings.credentials):
            self.discard(connection)
        else:
            self._keep_idle(connection)

    def discard(self, connection: Connection) -> None:
        self._closing.add(closing := asyncio.create_task(connection.close()))
        closing.add_done_callback(self._closing.discard)

    async def aclose(self) -> None:
        spares, self._spares = [task for task, _ in self._spares], []
        await cancel_all(spares)
        self._idle += [each.result() for each in spares if _has_succeeded(each)]
        while self._idle:
            self.discard(self._idle.pop())
        await asyncio.gather(*self._closing)

    def _new(self) -> Connection:
        return Connection(self._settings, was_old=self._is_old)

    def _keep_idle(self, connection: Connection) -> None:
        self._idle.append(connection)
        if len(self._idle) > _MOST_IDLE:
            self.discard(self._idle.pop(0))

    async def _ready(self) -> Connection | None:
        while self._idle or self._spares:
            if not self._idle:
                spare, is_wanted = self._spares.pop(0)
                is_wanted.set()
                if not spare.done():
                    return await spare
                self._idle += [spare.result()] if _has_succeeded(spare) else []
                continue
            with suppress(NoAnswer):
                return await self._listed(self._idle.pop())
        return None

    async def _spare(self, is_wanted: asyncio.Event) -> Connection:
        with suppress(TimeoutError):
            await asyncio.wait_for(is_wanted.wait(), _SPARE_DELAY)
        return await self._listed(self._new())

    async def _listed(self, connection: Connection) -> Connection:
        try:
            await connection.list_tools()
        except BaseException:
            self.discard(connection)
            raise
        return connection


def _has_succeeded(task: asyncio.Task[Connection]) -> bool:
    return not task.cancelled() and task.exception() is None
