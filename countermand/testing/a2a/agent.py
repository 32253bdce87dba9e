"""The simulated agent: its server, its tasks and its log."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, Self

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from countermand.agents.a2a.settings import DialectName
from countermand.model.errors import UsageError
from countermand.testing.a2a.behaviour import Behaviour
from countermand.testing.a2a.dialects import SPELLINGS
from countermand.testing.a2a.exchange import Exchange
from countermand.testing.a2a.log import Entry, Kind
from countermand.testing.a2a.state import AgentState, Deployment
from countermand.testing.a2a.task import SimulatedTask
from countermand.testing.loopback import Loopback


class SimulatedAgent(AgentState):
    """An A2A agent served from the running event loop.

        async with SimulatedAgent(Behaviour(then="run"), when={"acme": Behaviour()}) as agent:
            ...                                   # point a delegation at agent.url
            await agent.wait_for("canceled", 2)
            assert not agent.working

    A task behaves as the first entry of `when` whose key its message contains, or else as
    `behaviour`, which may be a function of the message's text. Both can be changed at any time.
    Wherever a method takes `containing`, it too picks tasks by their message.
    """

    def __init__(
        self,
        behaviour: Behaviour | Callable[[str], Behaviour] | None = None,
        when: Mapping[str, Behaviour] | None = None,
        *,
        dialect: DialectName = "jsonrpc-1.0",
        streaming: bool = True,
        listing: bool = True,
        keeps_context: bool = True,
        token: str | None = None,
        deployment: Deployment | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        **server_options: Any,
    ) -> None:
        if dialect not in SPELLINGS:
            raise UsageError(f"dialect cannot be {dialect!r}; use {', '.join(SPELLINGS)}")
        offers = (
            SPELLINGS[dialect](),
            streaming,
            listing,
            keeps_context,
            token,
            deployment or Deployment(),
        )
        super().__init__(behaviour or Behaviour(), dict(when or {}), *offers)
        self._server = Loopback(self._serve, host=host, port=port, **server_options)

    async def __aenter__(self) -> Self:
        await self.go_online()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.go_offline()
        for task in self.tasks:
            task.abandon()
        await asyncio.gather(*(task.work for task in self.tasks), return_exceptions=True)

    async def go_offline(self) -> None:
        """Drop every connection and refuse new ones. The work goes on."""
        await self._server.__aexit__()

    async def go_online(self) -> None:
        await self._server.__aenter__()

    @property
    def url(self) -> str:
        return self._server.url

    @property
    def log(self) -> list[Entry]:
        return self.journal.entries

    @property
    def tasks(self) -> list[SimulatedTask]:
        return list(self.by_id.values())

    @property
    def working(self) -> list[SimulatedTask]:
        """The tasks whose work is really going on."""
        return [task for task in self.by_id.values() if task.working]

    def task(self, containing: str = "") -> SimulatedTask:
        """The one task whose message contains this."""
        found = self._matching(containing)
        if len(found) != 1:
            raise LookupError(f"{len(found)} tasks have a message containing {containing!r}")
        return found[0]

    def entries(self, kind: Kind, containing: str = "") -> list[Entry]:
        return self.journal.select(kind, containing)

    async def wait_for(
        self, kind: Kind, count: int = 1, *, containing: str = "", timeout: float = 60
    ) -> list[Entry]:
        """Wait until the log has `count` such entries, past ones included, and give them."""
        return await self.journal.wait(kind, count, containing, timeout)

    def release(self, containing: str = "") -> None:
        """Let the tasks that now wait or run complete."""
        for task in self._matching(containing):
            task.release()

    def reply_now(self, containing: str = "") -> None:
        """Send the late replies that are being held back."""
        for task in self._matching(containing):
            task.may_reply.set()

    def _matching(self, containing: str) -> list[SimulatedTask]:
        return [task for task in self.by_id.values() if containing in task.message]

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            content = await request.body()
        except ClientDisconnect:
            return
        exchange = Exchange(self, request, send, drop=lambda: self._server.drop(scope))
        serving = asyncio.create_task(exchange.serve(content))
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([serving, gone], return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
        finally:
            serving.cancel()
            gone.cancel()
