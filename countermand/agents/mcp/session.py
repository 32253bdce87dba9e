"""One run's connection to a server, which may keep state from each call to the next.

It ends with its run, but stays while a parent may still undo its calls, and for `keep_session`
while a follow-up needs it. It is lost if its process exits, its server ends it, its worker stops,
or a result over stdio is too large. No undo is then sent, as it would act on other state, and the
run's next call fails before a new session is made.
"""

import asyncio
from typing import Protocol

from countermand.agents.mcp.connection import GONE, Connection, ErrorReply
from countermand.agents.mcp.pool import Pool
from countermand.model import values


class Member(Protocol):
    @property
    def is_cancelled(self) -> bool: ...


class Session:
    def __init__(self, record: values.Session, pool: Pool) -> None:
        self.record = record
        self.calls: set[Member] = set()
        """Those that have yet to end."""
        self.has_state = False
        """A call has ended in it."""
        self._pool = pool
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()

    @property
    def is_lost(self) -> bool:
        return self._connection is not None and not self._connection.is_alive

    async def connect(self) -> Connection:
        """Raises NoAnswer, or ErrorReply if it is lost: another connection would lack its state."""
        async with self._connecting:
            self._connection = self._connection or await self._pool.take()
        if self.is_lost:
            raise ErrorReply(GONE, 0)
        return self._connection

    def close(self) -> None:
        if self._connection:
            self._pool.discard(self._connection)
