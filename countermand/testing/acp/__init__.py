"""A simulated ACP agent. `python -m countermand.testing.acp --help` lists what it can do."""

from countermand.testing.acp.handle import SimulatedACPAgent

__all__ = ["SimulatedACPAgent"]
