"""Following and stopping an Agno run.

A run is always streamed, because only then does a cancel stop it. It ends when its stream does,
and can be read back only after that, and only from an agent with a db.
"""

import asyncio
from contextlib import suppress
from time import monotonic

from countermand.agents.a2a.agno_dialect import Agno
from countermand.agents.a2a.client import A2AClient
from countermand.agents.runtime.concurrency import pause
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.following import Follower
from countermand.agents.runtime.remote import POLL_SECONDS, Update
from countermand.agents.runtime.stopping import Stopper
from countermand.model.calls import Report

_LOST = "run lost: Agno drops a run with the connection that started it"
_NO_DETACH = 'on_cancel="detach" cannot be kept: an Agno run dies with our connection; use "finish"'
_MEMBERS = (
    "the end of the team's stream was not seen; its members were told to stop, "
    "but Agno cannot show that they have"
)
_GLANCE_SECONDS = 0.1
_STREAM_LAG_SECONDS = 2
_LAST_READ_SECONDS = 5


class AgnoFollower(Follower):
    async def start(self) -> None:
        if self._call.on_cancel == "detach":
            self._emit(Report(state="unsent", detail=_NO_DETACH))
            return
        self._emit(Report(held=True))
        await super().start()

    def _take(self, update: Update) -> None:
        # Later events carry the id of a team's member, or after an error one that is made up.
        if self._call.task_id:
            update.task_id, update.context_id = self._call.task_id, self._call.context_id
        super()._take(update)

    async def _read(self) -> Update | None:
        claim = self._claim
        if claim:
            with suppress(AgentError, TimeoutError):
                async with asyncio.timeout(_LAST_READ_SECONDS):
                    stored = await self._remote.get(self._call)
                if stored.ended:
                    return stored
                self._verdict = Report(fault="its stream has ended, but the run is paused")
                return None
            return claim
        task = await super()._read()
        if task and task.state == "canceled":
            if self._listening:
                # If the stream is alive its end is close behind, and cuts this read short.
                await asyncio.sleep(_STREAM_LAG_SECONDS)
                if self._claim:
                    return task
            # A fault, so that it is stopped: a team's members work on until they are told.
            self._verdict = Report(fault=_LOST)
            return None
        return task

    def _give_up(self, error: AgentError) -> Report | None:
        if self._listening or self._claim:
            return None
        if error.kind == "not found" and monotonic() - self._closed_at > self._lag:
            return Report(fault=_LOST)
        return super()._give_up(error) if error.kind != "not found" else None


class AgnoStopper(Stopper):
    _remote: A2AClient

    async def _read_until_ended(self) -> Update:
        task = await super()._read_until_ended()
        dialect = await self._remote.dialect()
        if task.state == "completed" or not (isinstance(dialect, Agno) and dialect.is_team):
            return task
        # A team reads the same whether it was stopped or lost its stream, and in the second case
        # its members work on until they are told. Only the stream's end shows a stop, so its
        # holder, if there is one, reports first.
        while self._cancel_error:
            self._explain()
            await pause(POLL_SECONDS, self._cancel_answered)
        self._blocked(f"still working: {_MEMBERS}")
        while self._call.key in self._remote.watchers:
            await asyncio.sleep(_GLANCE_SECONDS)
        await asyncio.sleep(_STREAM_LAG_SECONDS)
        task.unclean = _MEMBERS
        return task

    def _explain(self) -> None:
        unseen = isinstance(self._read_back, AgentError) and self._read_back.kind == "not found"
        if self._cancel_error or not unseen:
            super()._explain()
        elif self._call.key in self._remote.watchers:
            self._blocked("still working: the cancel was acknowledged, but the stream goes on")
        else:
            self._blocked(
                "not found: the cancel was acknowledged, "
                "but Agno shows a run only once it has ended, and only with a db"
            )
