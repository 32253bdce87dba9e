"""Countermand: a durable saga orchestrator for cancellable multi-agent delegations.

All that is public is here, and in `countermand.adapters`, `.chat`, `.frameworks` and `.testing`.
Each name is imported when first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from countermand.addons.bulk.client import Answered, BulkReceipt, Foreseen, Settled
    from countermand.addons.conversations.recording import Messages, history
    from countermand.addons.conversations.rules import Rewound
    from countermand.builtin.fanout.undo import send_undo
    from countermand.client.client import Client, connect
    from countermand.client.history.artifacts import Saved
    from countermand.client.history.audit import Audit, Line, Span
    from countermand.client.listing import Listed
    from countermand.client.run import Run
    from countermand.client.sync import SyncClient, SyncRun, connect_sync
    from countermand.model.comparisons import compare_arguments
    from countermand.model.conversation.record import ToolCall
    from countermand.model.entry_status import EffectState, State, Stop
    from countermand.model.errors import (
        Busy,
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
    from countermand.model.messages import Receipt
    from countermand.model.outcome import Child, Cost, Outcome, Question, Step, Timing
    from countermand.model.transcript import Chunk
    from countermand.model.values import (
        Artifact,
        Budget,
        Decision,
        Part,
        Reason,
        Reply,
        Session,
        Spend,
        Undo,
    )
    from countermand.model.views.events import Event
    from countermand.model.views.forecast import Forecast, Left
    from countermand.saga.api import Done, Saga
    from countermand.saga.definition import delegation
    from countermand.saga.delegation import Delegation
    from countermand.saga.raw.declared import Declaration
    from countermand.saga.work.base import Work
    from countermand.saga.workflow import current_saga
    from countermand.step.approvals import Approval, Declined
    from countermand.step.commands import run_command
    from countermand.step.context import NoEffect, step_key
    from countermand.step.declarations import Effect
    from countermand.step.effects import approve_call, as_effect, effect
    from countermand.step.running_step import RunningStep, current_step
    from countermand.worker.plugin import CountermandPlugin
    from countermand.worker.serve import serve

_HOMES = {
    "countermand.addons.conversations.recording": "Messages history",
    "countermand.addons.conversations.rules": "Rewound",
    "countermand.model.conversation.record": "ToolCall",
    "countermand.builtin.fanout.undo": "send_undo",
    "countermand.client.history.artifacts": "Saved",
    "countermand.client.history.audit": "Audit Line Span",
    "countermand.addons.bulk.client": "Answered BulkReceipt Foreseen Settled",
    "countermand.client.client": "Client connect",
    "countermand.client.listing": "Listed",
    "countermand.client.run": "Run",
    "countermand.client.sync": "SyncClient SyncRun connect_sync",
    "countermand.model.comparisons": "compare_arguments",
    "countermand.model.entry_status": "EffectState State Stop",
    "countermand.model.errors": "Busy ChildFailed ConfigError CountermandError StepFailed "
    "TooLate Unavailable UnknownRun UsageError WorkFailed",
    "countermand.model.views.events": "Event",
    "countermand.model.views.forecast": "Forecast Left",
    "countermand.model.messages": "Receipt",
    "countermand.model.outcome": "Child Cost Outcome Question Step Timing",
    "countermand.model.transcript": "Chunk",
    "countermand.model.values": "Artifact Budget Decision Part Reason Reply Session Spend Undo",
    "countermand.saga.api": "Done Saga",
    "countermand.saga.raw.declared": "Declaration",
    "countermand.saga.definition": "delegation",
    "countermand.saga.delegation": "Delegation",
    "countermand.saga.work.base": "Work",
    "countermand.saga.workflow": "current_saga",
    "countermand.step.approvals": "Approval Declined",
    "countermand.step.commands": "run_command",
    "countermand.step.context": "NoEffect step_key",
    "countermand.step.declarations": "Effect",
    "countermand.step.effects": "approve_call as_effect effect",
    "countermand.step.running_step": "RunningStep current_step",
    "countermand.worker.plugin": "CountermandPlugin",
    "countermand.worker.serve": "serve",
}

__all__ = [
    "Answered",
    "Approval",
    "Artifact",
    "Audit",
    "Budget",
    "BulkReceipt",
    "Busy",
    "Child",
    "ChildFailed",
    "Chunk",
    "Client",
    "ConfigError",
    "Cost",
    "CountermandError",
    "CountermandPlugin",
    "Decision",
    "Declaration",
    "Declined",
    "Delegation",
    "Done",
    "Effect",
    "EffectState",
    "Event",
    "Forecast",
    "Foreseen",
    "Left",
    "Line",
    "Listed",
    "Messages",
    "NoEffect",
    "Outcome",
    "Part",
    "Question",
    "Reason",
    "Receipt",
    "Reply",
    "Rewound",
    "Run",
    "RunningStep",
    "Saga",
    "Saved",
    "Session",
    "Settled",
    "Span",
    "Spend",
    "State",
    "Step",
    "StepFailed",
    "Stop",
    "SyncClient",
    "SyncRun",
    "Timing",
    "TooLate",
    "ToolCall",
    "Unavailable",
    "Undo",
    "UnknownRun",
    "UsageError",
    "Work",
    "WorkFailed",
    "approve_call",
    "as_effect",
    "compare_arguments",
    "connect",
    "connect_sync",
    "current_saga",
    "current_step",
    "delegation",
    "effect",
    "history",
    "run_command",
    "send_undo",
    "serve",
    "step_key",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            value = globals()[name] = getattr(import_module(home), name)
            return value
    raise AttributeError(f"module 'countermand' has no attribute {name!r}")
