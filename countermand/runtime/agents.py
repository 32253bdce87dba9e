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
from countermand.runtime.shift import Shift
from countermand.settings.config import AgentSettings, Config


def adapter(name: str, settings: AgentSettings) -> Agent:
    if isinstance(settings, A2ASettings):
        from countermand.agents.a2a.agent import A2AAgent

        return A2AAgent(name, settings)
    from countermand.agents.acp.agent import ACPAgent

    return ACPAgent(name, settings)


class AgentActivities:
    def __init__(self, config: Config, holder: str) -> None:
        self._config = config
        self._holder = holder
        self._agents = {name: adapter(name, settings) for name, settings in config.agents.items()}
        self._outboxes: dict[str, Outbox] = {}

    def all(self) -> list[Callable[..., Any]]:
        return [self.attend, self.stop]

    @activity.defn(name=names.ATTEND)
    async def attend(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        with self._shift(Batch.model_validate(batch)) as shift:
            return [report.plain() for report in await shift.attend()]

    @activity.defn(name=names.STOP)
    async def stop(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        with self._shift(Batch.model_validate(batch)) as shift:
            return [report.plain() for report in await shift.stop()]

    async def aclose(self) -> None:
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
        if execution not in self._outboxes:
            self._outboxes[execution] = Outbox(activity.client(), run, execution)
        outbox = self._outboxes[execution]
        outbox.join(batch)
        try:
            with heartbeats():
                yield Shift(batch, self._agent, outbox, self._holder)
        finally:
            outbox.users -= 1
            if not outbox.users:
                del self._outboxes[execution]
