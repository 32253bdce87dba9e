"""What a simulated agent offers and has done, as each request to it finds it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from countermand.testing.a2a.behaviour import Behaviour
from countermand.testing.a2a.dialects import Json, JsonRpc
from countermand.testing.a2a.log import Log
from countermand.testing.a2a.task import SimulatedTask


@dataclass(kw_only=True)
class Deployment:
    """The host or proxy in front of a simulated agent."""

    card_path: str = "/.well-known/agent-card.json"
    card_names: str | None = None
    """The URL in its card, if that is not where it is served."""
    query: Mapping[str, str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    """What every request must carry."""
    session_header: str | None = None
    """A request finds a task only if this header is as it was in the send."""
    uuid_contexts: bool = False
    """It refuses a `contextId` that is no UUID."""
    refusal: tuple[int, float, bool] = field(default=(429, 0, False), init=False)

    def throttle(self, seconds: float, status: int = 429, *, retry_after: bool = True) -> None:
        """Turn every request away for so long."""
        self.refusal = status, time.monotonic() + seconds, retry_after


@dataclass(eq=False, repr=False)
class AgentState:
    behaviour: Behaviour | Callable[[str], Behaviour]
    when: dict[str, Behaviour]
    spelling: JsonRpc
    streaming: bool
    listing: bool
    keeps_context: bool
    """False refuses a message that names its own context."""
    token: str | None
    """The bearer token that every request but the card's must carry."""
    deployment: Deployment
    journal: Log = field(default_factory=Log)
    by_id: dict[str, SimulatedTask] = field(default_factory=dict)
    limited: set[str] = field(default_factory=set)

    def behaviour_for(self, text: str) -> Behaviour:
        for fragment, behaviour in self.when.items():
            if fragment in text:
                return behaviour
        return self.behaviour(text) if callable(self.behaviour) else self.behaviour

    def card(self, url: str) -> Json:
        return self.spelling.card(self.deployment.card_names or url) | {
            "name": "Simulated agent",
            "description": "Writes chunks, and does with a cancel what it has been told to.",
            "version": "1",
            "capabilities": {"streaming": self.streaming},
            "defaultInputModes": ["text/plain", "application/json"],
            "defaultOutputModes": ["text/plain"],
            "skills": [{"id": "work", "name": "work", "description": "Works.", "tags": ["test"]}],
        }
