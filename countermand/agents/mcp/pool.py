"""Keeps a few idle connections to one server, since a process is slow to start."""

import asyncio

from countermand.agents.mcp.connection import Connection, NoAnswer
from countermand.agents.mcp.settings import MCPSettings

_MOST_IDLE = 4


class Pool:
    def __init__(self, settings: MCPSettings) -> None:
        self._settings = settings
        self._idle: list[Connection] = []
        self._closing: set[asyncio.Task[None]] = set()

    async def take(self) -> Connection:
        """One that has just listed its tools, and so is alive. Raises NoAnswer."""
        while True:
            was_idle = bool(self._idle)
            connection = self._idle.pop() if was_idle else Connection(self._settings)
            try:
                await connection.list_tools()
                return connection
            except BaseException as error:
                self.discard(connection)
                if not (was_idle and isinstance(error, NoAnswer)):
                    raise

    def give_back(self, connection: Connection) -> None:
        connection.on_form = None
        if connection.process and self._settings.credentials:
            self.discard(connection)  # Those in its environment may expire.
            return
        self._idle.append(connection)
        if len(self._idle) > _MOST_IDLE:
            self.discard(self._idle.pop(0))

    def discard(self, connection: Connection) -> None:
        self._closing.add(closing := asyncio.create_task(connection.close()))
        closing.add_done_callback(self._closing.discard)

    async def aclose(self) -> None:
        while self._idle:
            self.discard(self._idle.pop())
        await asyncio.gather(*self._closing)
