"""Simulated agents and models, a local Temporal and the cancel explorer.

It needs the `testing` extra.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from countermand.ops.local_server import local_temporal
    from countermand.testing.a2a import Behaviour, SimulatedAgent
    from countermand.testing.a2a.state import Deployment
    from countermand.testing.acp import SimulatedACPAgent
    from countermand.testing.conformance import check_adapter
    from countermand.testing.explorer.points import BrokenPoint, Exploration
    from countermand.testing.explorer.search import explore
    from countermand.testing.model import ScriptedModel, Turn

_HOMES = {
    "local_temporal": "countermand.ops.local_server",
    "Behaviour": "countermand.testing.a2a",
    "Deployment": "countermand.testing.a2a.state",
    "SimulatedAgent": "countermand.testing.a2a",
    "SimulatedACPAgent": "countermand.testing.acp",
    "BrokenPoint": "countermand.testing.explorer.points",
    "Exploration": "countermand.testing.explorer.points",
    "ScriptedModel": "countermand.testing.model",
    "Turn": "countermand.testing.model",
    "check_adapter": "countermand.testing.conformance",
    "explore": "countermand.testing.explorer.search",
}

__all__ = [
    "Behaviour",
    "BrokenPoint",
    "Deployment",
    "Exploration",
    "ScriptedModel",
    "SimulatedACPAgent",
    "SimulatedAgent",
    "Turn",
    "check_adapter",
    "explore",
    "local_temporal",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'countermand.testing' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
