"""Countermand: a durable saga orchestrator for cancellable multi-agent delegations.

All that is public is here, and in `countermand.adapters`, `.frameworks` and `.testing`.
Each name is imported when first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from countermand.builtin.fanout.undo import send_undo
    from countermand.client.client import Client, connect
    from countermand.client.run import Run
    from countermand.client.sync import SyncClient, SyncRun, connect_sync
    from countermand.model.errors import (
        ChildFailed,
        ConfigError,
        CountermandError,
        StepFailed,
        TooLate,
        Unavailable,
        UnknownRun,
        UsageError,
        WorkFailed,
    )
    from countermand.model.events import Event
    from countermand.model.messages import Receipt
    from countermand.model.outcome import Outcome
    from countermand.model.values import Artifact, Budget, Part, Reason, Reply, Undo
    from countermand.saga.api import Saga
    from countermand.saga.definition import delegation
    from countermand.saga.delegation import Delegation
    from countermand.saga.work.base import Work
    from countermand.saga.workflow import current_saga
    from countermand.step.commands import run_command
    from countermand.step.context import NoEffect, step_key
    from countermand.step.declarations import Effect
    from countermand.step.effects import as_effect, effect
    from countermand.step.running_step import RunningStep, current_step
    from countermand.worker.plugin import CountermandPlugin
    from countermand.worker.serve import serve

_HOMES = {
    "builtin.fanout.undo": "send_undo",
    "client.client": "Client connect",
    "client.run": "Run",
    "client.sync": "SyncClient SyncRun connect_sync",
    "model.errors": "ChildFailed ConfigError CountermandError StepFailed TooLate Unavailable "
    "UnknownRun UsageError WorkFailed",
    "model.events": "Event",
    "model.messages": "Receipt",
    "model.outcome": "Outcome",
    "model.values": "Artifact Budget Part Reason Reply Undo",
    "step.context": "NoEffect step_key",
    "step.running_step": "RunningStep current_step",
    "saga.workflow": "current_saga",
    "step.declarations": "Effect",
    "step.effects": "as_effect effect",
    "step.commands": "run_command",
    "worker.plugin": "CountermandPlugin",
    "worker.serve": "serve",
    "saga.api": "Saga",
    "saga.definition": "delegation",
    "saga.delegation": "Delegation",
    "saga.work.base": "Work",
}

__all__ = [
    "Artifact",
    "Budget",
    "ChildFailed",
    "Client",
    "ConfigError",
    "CountermandError",
    "CountermandPlugin",
    "Delegation",
    "Effect",
    "Event",
    "NoEffect",
    "Outcome",
    "Part",
    "Reason",
    "Receipt",
    "Reply",
    "Run",
    "RunningStep",
    "Saga",
    "StepFailed",
    "SyncClient",
    "SyncRun",
    "TooLate",
    "Unavailable",
    "Undo",
    "UnknownRun",
    "UsageError",
    "Work",
    "WorkFailed",
    "as_effect",
    "connect",
    "connect_sync",
    "current_saga",
    "current_step",
    "delegation",
    "effect",
    "run_command",
    "send_undo",
    "serve",
    "step_key",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            value = globals()[name] = getattr(import_module(f"countermand.{home}"), name)
            return value
    raise AttributeError(f"module 'countermand' has no attribute {name!r}")
