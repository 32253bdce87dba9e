"""An A2A agent. Nothing can be asked of it until its card has been read."""

import asyncio
from time import monotonic

from countermand.agents.a2a.agno_dialect import Agno
from countermand.agents.a2a.agno_run import AgnoFollower, AgnoStopper
from countermand.agents.a2a.client import A2AClient
from countermand.agents.a2a.dialects import Dialect
from countermand.agents.a2a.settings import A2ASettings
from countermand.agents.base import Emit
from countermand.agents.runtime.agent import RemoteAgent
from countermand.agents.runtime.endings import unsent
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.following import Follower
from countermand.agents.runtime.stopping import Stopper, heading
from countermand.model.calls import Call, Report

_CARD_RETRY_SECONDS = 0.5


class A2AAgent(RemoteAgent):
    def __init__(self, name: str, settings: A2ASettings) -> None:
        self.name = name
        self.client = A2AClient(settings)
        super().__init__(self.client)

    async def prepare(self) -> Report | None:
        try:
            if seconds := self.client.backoff.remaining():
                raise AgentError("rate limited", "it has asked for a pause", seconds)
            await self.client.dialect()
        except AgentError as error:
            if error.kind in ("no answer", "internal error"):
                error.retry_in = error.retry_in or 0  # Reading a card starts no work.
            return unsent(self.client, error)
        return None

    async def _start(self, call: Call, emit: Emit) -> None:
        if refusal := await self.prepare():
            emit(refusal)
        else:
            await super()._start(call, emit)

    async def _stop(self, call: Call, emit: Emit) -> None:
        said = None
        if not self.client.known:
            emit(Report(obstacle="unreachable: no answer to the request for its card"))
        while isinstance(found := await self._dialect(), AgentError):
            if said != (obstacle := f"{heading(found)}: no cancel could be sent: {found}"):
                emit(Report(obstacle=(said := obstacle)))
            await asyncio.sleep(_CARD_RETRY_SECONDS)
        await (AgnoStopper if isinstance(found, Agno) else Stopper)(self.client, call, emit).stop()

    async def _dialect(self) -> Dialect | AgentError:
        try:
            if not self.client.known:
                await self.client.backoff.wait(urgent=True)
            return await self.client.dialect()
        except AgentError as error:
            return error

    async def _follower(self, call: Call, emit: Emit) -> Follower:
        """The task may exist, so a card that cannot be read is waited for, and is not `unsent`."""
        limit = monotonic() + self.client.settings.patience
        while isinstance(found := await self._dialect(), AgentError):
            if monotonic() > limit:
                raise found
            await asyncio.sleep(_CARD_RETRY_SECONDS)
        return (AgnoFollower if isinstance(found, Agno) else Follower)(self.client, call, emit)
