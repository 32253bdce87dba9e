"""What every worker serves, besides the core and the user's own code."""

from collections.abc import Callable
from typing import Any

from countermand.saga.definition import Delegation
from countermand.settings.config import Config

DELEGATIONS: list[Delegation[Any, Any]] = []
"""A user's delegation of the same name takes the place of one of these."""
WORKFLOWS: list[type] = []


def activities(config: Config) -> list[Callable[..., Any]]:
    """They run on the worker's own task queue, as steps and undos do."""
    return []
