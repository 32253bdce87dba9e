"""A worker's agents. One with a `credentials` function is made anew for each identity.

So two users share no connection, cookie, session or process.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from countermand.agents.base import Agent
from countermand.agents.secrets.scrubber import of_this_process
from countermand.model.errors import ConfigError
from countermand.model.values import Identity
from countermand.settings.config import Config

_IDLE = 120.0
"""How long a user's agents are kept once nothing uses them. A stop may still ask after a task."""

MakeAgent = Callable[[str, Identity | None], Agent]


@dataclass
class _OneUsers:
    agents: dict[str, Agent] = field(default_factory=dict)
    uses: int = 0
    expiry: asyncio.TimerHandle | None = None


class AgentPool:
    def __init__(self, config: Config, make: MakeAgent) -> None:
        self._config = config
        self._make = make
        # All are made now, so that an entry which does not suit its adapter stops the worker.
        self._shared = {name: make(name, None) for name in config.agents}
        # A worker does not use the gateway's keys, but it may share the gateway's variables.
        jwt, keys = config.gateway.jwt, config.gateway.keys
        named = [jwt.secret_env if jwt else None, *(key.token_env for key in keys)]
        of_this_process.add(os.environ.get(name, "") for name in named if name)
        self._users: dict[tuple[object, ...], _OneUsers] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @contextmanager
    def acting_for(self, identity: Identity) -> Iterator[Callable[[str], Agent]]:
        """Gives a function from a name to an agent, which raises ConfigError if there is none."""
        key = (identity.principal, *sorted(identity.labels.items()))
        user = self._users.setdefault(key, _OneUsers())

        def agent(name: str) -> Agent:
            if name not in self._shared:
                raise ConfigError(self._config.unknown_agent(name))
            if self._config.agents[name].credentials is None:
                return self._shared[name]
            if name not in user.agents:
                user.agents[name] = self._make(name, identity)
            return user.agents[name]

        user.uses += 1
        if user.expiry is not None:
            user.expiry.cancel()
        try:
            yield agent
        finally:
            user.uses -= 1
            if not user.uses and user.agents:
                user.expiry = asyncio.get_running_loop().call_later(_IDLE, self._close, key)
            elif not user.uses:
                del self._users[key]

    async def aclose(self) -> None:
        for key in [key for key, user in self._users.items() if user.agents]:
            self._close(key)
        await asyncio.gather(*self._closing, *(agent.aclose() for agent in self._shared.values()))

    def _close(self, key: tuple[object, ...]) -> None:
        user = self._users.pop(key)
        if user.expiry is not None:
            user.expiry.cancel()
        for agent in user.agents.values():
            self._closing.add(closing := asyncio.create_task(agent.aclose()))
            closing.add_done_callback(self._closing.discard)
