"""Where one entry stands, in the Outcome's words. Whatever is not known to be clean is not."""

from typing import Literal, TypeGuard

from countermand.model.entry import (
    ActionEntry,
    Askable,
    Entry,
    RunEntry,
    StepEntry,
    TaskEntry,
    WorkflowEntry,
)
from countermand.model.states import ENDED

State = Literal["working", "input-required", "canceling", "completed", "canceled", "failed"]
Stop = Literal["not-started", "confirmed", "finished", "killed", "detached", "unconfirmed"]
EffectState = Literal[
    "none", "attempted", "kept", "undone", "irreversible", "resolved",
    "running", "undo-due", "undoing", "undo-failed", "undo-held", "unknown",
]  # fmt: skip

UNCLEAN_EFFECTS = frozenset(
    {"undo-failed", "undo-held", "unknown", "running", "undo-due", "undoing"}
)
_UNDO_EFFECTS: dict[str, EffectState] = {
    "running": "undoing",
    "done": "undone",
    "failed": "undo-failed",
    "held": "undo-held",
}


def effect(entry: ActionEntry) -> EffectState:
    """What is left of a step, or of an agent's work."""
    if entry.resolved is not None:
        return "resolved"
    if entry.phase in ("queued", "unsent"):
        return "none"
    if entry.live:
        if not entry.overdue:
            return "running"
        return "undo-held" if entry.kind == "agent" and entry.undo else "unknown"
    if entry.is_overrunning:
        return "unknown"
    if entry.undo is not None and entry.refused:
        return "attempted" if entry.unclean is None else "unknown"
    if entry.is_kept and entry.declared != "read_only":
        return "irreversible" if entry.is_irreversible else "kept"
    # What a run inherits comes with no reason, though an earlier run may have undone it.
    if entry.undo is not None and (entry.reason is not None or entry.undo_state == "done"):
        if entry.undo_retry:
            return "undo-failed"
        is_due_again = entry.undo_state == "done" and entry.is_overtaken
        return "undo-due" if is_due_again else _UNDO_EFFECTS.get(entry.undo_state or "", "undo-due")
    if entry.declared == "read_only":
        return "none"
    if entry.wound_down:
        return "unknown"
    if entry.phase == "completed":
        return "irreversible" if entry.is_irreversible else "kept"
    if entry.is_irreversible or entry.undo is not None or entry.unseen:
        return "unknown"
    # An agent that was stopped half way did whatever it did.
    return "kept" if entry.kind == "agent" else "attempted"


def is_step(entry: Entry) -> TypeGuard[StepEntry]:
    """Whether an Outcome lists it among the steps. A raw child workflow is among the children."""
    return isinstance(entry, StepEntry) and entry.raw != "workflow"


def stop(entry: Entry) -> Stop | None:
    """How a child's stop went. None if it needed none, or is still being stopped."""
    if entry.phase == "unsent":
        return "not-started"
    if entry.detached:
        return "detached"
    if entry.live:
        return "unconfirmed" if entry.overdue else None
    if isinstance(entry, WorkflowEntry) and entry.run_id is not None and entry.unclean is not None:
        return "unconfirmed"
    if not entry.caught:
        return None
    if isinstance(entry, TaskEntry) and entry.killed:
        return "killed"
    return "finished" if entry.phase == "completed" else "confirmed"


def state(entry: Entry) -> State:
    """A child's or a step's state."""
    if entry.phase in ENDED:
        if entry.phase == "failed" or (entry.error is not None and not _gave_up(entry)):
            return "failed"
        return "completed" if entry.phase == "completed" else "canceled"
    if entry.overdue and entry.error is not None:
        return "failed"
    being_stopped = entry.reason is not None and entry.on_cancel == "cancel" and not entry.overdue
    run = entry if isinstance(entry, RunEntry) else None
    if being_stopped or (run and run.cause is not None):
        return "canceling"
    return "input-required" if entry.phase == "waiting" or (run and run.asking) else "working"


def _gave_up(entry: Entry) -> bool:
    """An agent that cancels its own task has an error to explain it, and still reads canceled."""
    return entry.phase == "canceled" and not entry.caught


def detail(entry: Entry) -> str | None:
    """What an operator needs to know about it."""
    if entry.resolved is not None:
        return entry.resolved
    notes = [_why_unconfirmed(entry) if entry.live and entry.overdue else None]
    notes.append(entry.unclean)
    notes += _of_its_effect(entry) if isinstance(entry, ActionEntry) else [entry.error]
    if entry.unused:
        notes.append("not started: it was never awaited")
    return "; ".join(dict.fromkeys(note for note in notes if note)) or None


def _of_its_effect(entry: ActionEntry) -> list[str | None]:
    notes = [entry.undo_error, entry.error]
    if entry.is_overrunning:
        notes.append("an attempt was still running past its time, and has not been seen to end")
    elif entry.undo_retry:
        notes.append("the follow-up tries it again")
    if entry.unseen and effect(entry) == "unknown":
        notes.append("an attempt was not seen to end, and may act yet")
    if entry.wound_down and effect(entry) == "unknown":
        notes.append(
            "it ran, and declares no effect; say that it has an undo, is read_only or is "
            "irreversible, with @effect or in `effects`"
        )
    if entry.undo is not None and entry.refused:
        notes.append("its undo was not run, as that could reverse other work")
    if entry.result_lost:
        notes.append("the store has lost its result")
    return notes


def _why_unconfirmed(entry: Entry) -> str:
    if isinstance(entry, TaskEntry) and entry.task_id is None:
        lost = entry.obstacle is not None and entry.obstacle.startswith("send lost")
        return entry.obstacle if entry.obstacle and lost else "send lost: the agent never replied"
    if entry.on_cancel == "finish":
        return "still working: it was let finish, and the grace ran out"
    if entry.kind == "agent":
        return entry.obstacle or "unreachable: no read-back came before the grace ran out"
    return entry.obstacle or "still working when the grace ran out"


def is_unclean(entry: Entry) -> bool:
    """Whether this entry, leaving aside those below it, keeps its run from being clean."""
    if entry.resolved is not None or entry.detached:
        return False
    if entry.unclean is not None:
        return True
    if isinstance(entry, ActionEntry):
        return effect(entry) in UNCLEAN_EFFECTS
    return entry.kind == "delegation" and entry.live


def is_asking(entry: Entry) -> TypeGuard[Askable]:
    """Whether it waits for an answer that would still count."""
    return entry.phase == "waiting" and entry.reason is None and entry.error is None
