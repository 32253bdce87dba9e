"""What a simulated agent offers and has done, as each request to it finds it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from countermand.testing.a2a.behaviour import Behaviour
from countermand.testing.a2a.deployment import Deployment
from countermand.testing.a2a.dialects import Json, JsonRpc
from countermand.testing.a2a.log import Log
from countermand.testing.a2a.task import SimulatedTask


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
