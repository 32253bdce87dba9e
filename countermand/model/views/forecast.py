"""What a cancel would stop, undo, keep and leave, were it to arrive now."""

from operator import not_

from pydantic import Field

from countermand.model import entry_status, winddown
from countermand.model.entry import ActionEntry, Entry, RunEntry
from countermand.model.ledger import Ledger
from countermand.model.messages import Standing
from countermand.model.values import Keep, Record


class Left(Record):
    name: str
    why: str


class Forecast(Record):
    answer: Standing
    stop: list[str] = Field(default_factory=list)
    """Children, and the steps that a cancel interrupts, such as a model's turn."""
    wait_for: list[str] = Field(default_factory=list)
    """Other steps in flight, and children that are let finish, with all that is below them."""
    undo: list[str] = Field(default_factory=list)
    """In the order in which they would run."""
    leave: list[Left] = Field(default_factory=list)
    keep: list[str] = Field(default_factory=list, exclude_if=not_)
    """What has an undo, and would stand all the same: at once, or if it completes."""
    reuse: list[str] = Field(default_factory=list, exclude_if=not_)
    """For a resume. What its code does not ask for again is undone instead."""


def forecast(ledger: Ledger, top: Entry, answer: Standing, keep: Keep = False) -> Forecast:
    result = Forecast(answer=answer)
    if answer == "too-late":
        return result
    undos, pending, kept = [], [(top, False)], winddown.named(ledger, top, keep)
    while pending:
        entry, let_finish = pending.pop()
        path, why = ledger.path(entry), _spared(entry, insist=entry is top)
        if entry.phase in ("queued", "unsent"):
            continue
        let_finish |= entry.on_cancel == "finish" and entry is not top
        if entry.live and entry.kind in ("step", "agent", "delegation") and path:
            runs_on = entry_status.is_step(entry) and not entry.interrupt
            if let_finish or runs_on or entry.is_committed:
                result.wait_for.append(path)
            elif why is None:
                result.stop.append(path)
        if why is not None:
            result.leave.append(Left(name=path, why=why))
            continue
        if isinstance(entry, ActionEntry) and _would_be_undone(entry):
            may_complete = entry.succeeded or path in result.wait_for
            if entry.is_kept or (entry.key in kept and entry.reason is None and may_complete):
                result.keep.append(path)
            else:
                undos.append(entry)
        pending += [(below, let_finish) for below in reversed(ledger.children(entry))]
    undos.sort(key=lambda entry: entry.order, reverse=True)
    result.undo = [ledger.path(entry) for entry in undos]
    return result


def _would_be_undone(entry: ActionEntry) -> bool:
    return bool(entry.undo) and not entry.refused and entry.undo_state in (None, "running", "held")


def _spared(entry: Entry, insist: bool) -> str | None:
    """Why the wind-down would leave an entry, and all below it, as it is."""
    if entry.parent is None:
        return None
    if entry.on_cancel == "detach" and entry.live and not insist:
        return "detached"
    if isinstance(entry, RunEntry):
        finishes = entry.phase == "completed" or (entry.on_cancel == "finish" and not insist)
        if entry.committed is not None:
            return "committed"
        return "not adopted" if finishes and not (entry.adopt or entry.provisional) else None
    if not isinstance(entry, ActionEntry):
        return None
    if entry.is_irreversible:
        return "irreversible"
    took_effect = entry_status.effect(entry) in ("kept", "attempted") or (
        entry.kind == "step" and entry.live and entry.declared != "read_only"
    )
    return "no undo" if not entry.undo and took_effect else None
