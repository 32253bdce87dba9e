"""The activities that deal with agents, and the adapters that they share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from temporalio import activity

from countermand.agents.a2a.settings import A2ASettings
from countermand.agents.base import Agent
from countermand.model import names
from countermand.model.errors import ConfigError
from countermand.model.messages import Batch
from countermand.runtime.activity import heartbeats
from countermand.runtime.outbox import Outbox
from countermand.runtime.shift import Shared, Shift
from countermand.runtime.state import WorkerState
from countermand.settings.config import AgentSettings, Config


def adapter(name: str, settings: AgentSettings) -> Agent:
    if isinstance(settings, A2ASettings):
        from countermand.agents.a2a.agent import A2AAgent

        return A2AAgent(name, settings)
    from countermand.agents.acp.agent import ACPAgent

    return ACPAgent(name, settings)


class AgentActivities:
    def __init__(
        self, config: Config, state: WorkerState, adapter: Callable[[str, AgentSettings], Agent]
    ) -> None:
        self._config = config
        self._leases = state.leases
        self._agents = {name: adapter(name, settings) for name, settings in config.agents.items()}
        self._shared = Shared(
            self._agent, state.own_queue, state.registry, state.blocks, state.early_stops
        )
        self._outboxes: dict[str, Outbox] = {}

    def all(self) -> list[Callable[..., Any]]:
        return [self.attend, self.stop, self.tell]

    @activity.defn(name=names.ATTEND)
    async def attend(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        given = Batch.model_validate(batch)
        if given.execution not in (None, activity.info().workflow_run_id):
            return []  # The run was reset, and this may have been sent. It looks the tasks up.

        async def attend() -> list[dict[str, Any]]:
            with self._shift(given) as shift:
                return [report.plain() for report in await shift.attend()]

        return await self._leases.run(attend())

    @activity.defn(name=names.STOP)
    async def stop(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        with self._shift(Batch.model_validate(batch)) as shift, heartbeats():
            return [report.plain() for report in await shift.stop()]

    @activity.defn(name=names.TELL)
    async def tell(self, batch: dict[str, Any]) -> None:
        """A root under 0.1.0 asks for this. Its descendants stop their agents without it."""

    async def aclose(self) -> None:
        await self._shared.early_stops.aclose()
        for agent in self._agents.values():
            await agent.aclose()

    def _agent(self, name: str) -> Agent:
        if name not in self._agents:
            raise ConfigError(self._config.unknown_agent(name))
        return self._agents[name]

    @contextmanager
    def _shift(self, batch: Batch) -> Iterator[Shift]:
        info = activity.info()
        run, execution = info.workflow_id or "", info.workflow_run_id or ""
        if batch.owner is not None:
            run, execution = batch.owner.run, batch.owner.execution
        if execution not in self._outboxes:
            self._outboxes[execution] = Outbox(activity.client(), run, execution)
        outbox = self._outboxes[execution]
        outbox.join(batch)
        try:
            yield Shift(batch, self._shared, outbox)
        finally:
            outbox.users -= 1
            if not outbox.users:
                del self._outboxes[execution]
