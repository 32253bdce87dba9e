"""What every worker serves, besides the core and the user's own code."""

from collections.abc import Callable
from typing import Any

from countermand.builtin.fanout.delegation import AgentCheck, fanout
from countermand.builtin.fanout.undo import send_reverse
from countermand.saga.delegation import Delegation
from countermand.settings.config import Config

DELEGATIONS: list[Delegation[Any, Any]] = [fanout]
"""A user's delegation of the same name takes the place of one of these."""


def activities(config: Config) -> list[Callable[..., Any]]:
    """They run on the worker's own task queue, as steps and undos do."""
    return [AgentCheck(config).check, send_reverse]
