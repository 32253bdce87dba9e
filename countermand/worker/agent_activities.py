"""The activities that deal with agents."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from temporalio import activity

from countermand.agents.base import Agent, KeepsSessions
from countermand.model import names
from countermand.model.calls import Call, Report
from countermand.model.messages import Batch, Execution
from countermand.model.values import Identity
from countermand.step.context import heartbeats
from countermand.worker.attend import AgentBatch, Shared
from countermand.worker.state import WorkerState


class AgentActivities:
    def __init__(self, state: WorkerState) -> None:
        self._watches = state.watches
        self._agents = state.agents
        self._shared = Shared(state.own_queue, state.registry, state.blocks, state.early_stops)
        self._buffers = state.buffers
        self._sessions = state.sessions

    def all(self) -> list[Callable[..., Any]]:
        return [self.attend, self.stop]

    @activity.defn(name=names.ATTEND)
    async def attend(self, batch: dict[str, Any]) -> list[dict[str, Any]] | None:
        given = Batch.model_validate(batch)
        if given.execution not in (None, activity.info().workflow_run_id):
            return []  # The run was reset, and this may have been sent. It looks the tasks up.

        stack = ExitStack()
        work = stack.enter_context(self._batch_work(given))

        async def attend() -> list[Report]:
            with stack:
                return await work.attend()

        return await self._watches.run(given.jobs[0].name, work, attend())

    @activity.defn(name=names.STOP)
    async def stop(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        with self._batch_work(Batch.model_validate(batch)) as batch_work, heartbeats():
            return batch_work.result(await batch_work.stop())

    async def aclose(self) -> None:
        await asyncio.gather(self._shared.early_stops.aclose(), self._sessions.aclose())
        await asyncio.gather(self._agents.aclose(), self._buffers.aclose())

    @contextmanager
    def _batch_work(self, batch: Batch) -> Iterator[AgentBatch]:
        info = activity.info()
        run, execution = info.workflow_id or "", info.workflow_run_id or ""
        if batch.owner is not None:
            run, execution = batch.owner.run, batch.owner.execution
        identity = batch.identity or Identity()

        def keep_session(agent: Agent, call: Call) -> None:
            if call.session is None or call.session_use != "open":
                return
            if isinstance(agent, KeepsSessions) and agent.keeps_sessions_for is not None:
                owner = Execution(run=run, execution=execution)
                self._sessions.keep(agent, call.session, owner, self._agents.acting_for(identity))

        agents = self._agents.acting_for(identity)
        with self._buffers.of(run, execution) as buffer, agents as agent:
            buffer.learn(batch.flushes, batch.history_bytes)
            if batch.unwinding:
                buffer.stopping.set()
            yield AgentBatch(batch, agent, self._shared, buffer, keep_session)
