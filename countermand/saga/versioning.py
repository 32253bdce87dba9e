"""Workflow code's part in Worker Versioning."""

from collections.abc import Callable
from typing import Literal, TypeVar

from temporalio import workflow
from temporalio.common import VersioningBehavior

from countermand.model.errors import UsageError, clip

Behavior = VersioningBehavior | Literal["pinned", "auto-upgrade"]

_BY_NAME = {"pinned": VersioningBehavior.PINNED, "auto-upgrade": VersioningBehavior.AUTO_UPGRADE}

Class = TypeVar("Class", bound=type)


def read_behavior(given: object) -> VersioningBehavior:
    if isinstance(given, VersioningBehavior):
        return given
    if isinstance(given, str) and given in _BY_NAME:
        return _BY_NAME[given]
    raise UsageError(
        f'the versioning behavior is "pinned" or "auto-upgrade", and not {clip(repr(given), 100)}'
    )


def service_workflow(name: str, sandboxed: bool = True) -> Callable[[Class], Class]:
    """Defines a workflow of our own, which always goes to the current version.

    It runs none of the user's code, and may stay open long after the version that began it.
    """
    upgrades = VersioningBehavior.AUTO_UPGRADE
    return workflow.defn(name=name, sandboxed=sandboxed, versioning_behavior=upgrades)
