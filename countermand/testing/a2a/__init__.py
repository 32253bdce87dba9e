"""A simulated A2A agent: a real HTTP server that misbehaves on request and logs what it did."""

try:
    from countermand.testing.a2a.agent import SimulatedAgent
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: install Countermand with its `testing` extra") from None
from countermand.testing.a2a.behaviour import Behaviour
from countermand.testing.a2a.log import Entry
from countermand.testing.a2a.task import SimulatedTask

__all__ = ["Behaviour", "Entry", "SimulatedAgent", "SimulatedTask"]
