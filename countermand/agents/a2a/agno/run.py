"""Following and stopping an Agno run.

A run is always streamed, because only then does a cancel stop it. It ends when its stream does,
and can be read back only after that, and only from an agent with a db.
"""

import asyncio
from contextlib import suppress
from time import monotonic

from countermand.agents.a2a.agno.dialect import Agno
from countermand.agents.a2a.follow import LAG_SECONDS, Follower
from countermand.agents.a2a.stop import Stopper
from countermand.agents.a2a.trouble import Trouble
from countermand.agents.a2a.wire import Update
from countermand.model.calls import Report

_LOST = "run lost: Agno drops a run with the connection that started it"
_NO_DETACH = 'on_cancel="detach" cannot be kept: an Agno run dies with our connection; use "finish"'
_MEMBERS = (
    "the team's stream was lost; its members were then told to stop, "
    "but Agno cannot show that they have"
)
_GLANCE_SECONDS = 0.5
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
            with suppress(Trouble, TimeoutError):
                async with asyncio.timeout(_LAST_READ_SECONDS):
                    stored = await self._peer.get(self._call)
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

    def _give_up(self, trouble: Trouble) -> Report | None:
        if self._listening or self._claim:
            return None
        if trouble.kind == "not found" and monotonic() - self._closed_at > LAG_SECONDS:
            return Report(fault=_LOST)
        return super()._give_up(trouble) if trouble.kind != "not found" else None


class AgnoStopper(Stopper):
    _abandoned = False

    async def stop(self) -> None:
        dialect = await self._peer.dialect()
        if isinstance(dialect, Agno) and dialect.is_team and self._call.task_id:
            # A team that reads `canceled` before any cancel has lost its stream, not its members.
            with suppress(Trouble, TimeoutError):
                async with asyncio.timeout(_GLANCE_SECONDS):
                    self._abandoned = (await self._peer.get(self._call)).state == "canceled"
        await super().stop()

    def _counts(self, task: Update) -> bool:
        if self._abandoned:
            task.unclean = _MEMBERS
            return self._answer is None
        return task.ended

    def _explain(self) -> None:
        unseen = isinstance(self._reading, Trouble) and self._reading.kind == "not found"
        if self._answer or not unseen:
            super()._explain()
        elif self._call.key in self._peer.watchers:
            self._blocked("still working: the cancel was acknowledged, but the stream goes on")
        else:
            self._blocked(
                "not found: the cancel was acknowledged, "
                "but Agno shows a run only once it has ended, and only with a db"
            )
