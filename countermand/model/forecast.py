"""What a cancel would stop, undo and leave, were it to arrive now."""

from pydantic import Field

from countermand.model import entry_status
from countermand.model.entry import Entry
from countermand.model.ledger import Ledger
from countermand.model.values import Record


class Left(Record):
    name: str
    why: str


class Forecast(Record):
    answer: str
    stop: list[str] = Field(default_factory=list)
    wait_for: list[str] = Field(default_factory=list)
    """Steps in flight, and children that are let finish."""
    undo: list[str] = Field(default_factory=list)
    """In the order in which they would run."""
    leave: list[Left] = Field(default_factory=list)


def forecast(ledger: Ledger, top: Entry, answer: str) -> Forecast:
    result = Forecast(answer=answer)
    if answer == "too-late":
        return result
    undos, pending = [], [top]
    while pending:
        entry = pending.pop()
        path, why = ledger.path(entry), _spared(entry, insist=entry is top)
        if entry.phase in ("queued", "unsent"):
            continue
        if entry.live and entry.kind in ("step", "agent", "delegation") and path:
            let_finish = entry_status.is_step(entry) or entry.committed is not None
            if let_finish or (entry.on_cancel == "finish" and entry is not top):
                result.wait_for.append(path)
            elif why is None:
                result.stop.append(path)
        if why is not None:
            result.leave.append(Left(name=path, why=why))
            continue
        if entry.undo and not entry.refused and entry.undo_state in (None, "running", "held"):
            undos.append(entry)
        pending += reversed(ledger.children(entry))
    undos.sort(key=lambda entry: entry.order, reverse=True)
    result.undo = [ledger.path(entry) for entry in undos]
    return result


def _spared(entry: Entry, insist: bool) -> str | None:
    """Why the wind-down would leave an entry, and all below it, as it is."""
    if entry.parent is None:
        return None
    if entry.on_cancel == "detach" and entry.live and not insist:
        return "detached"
    if entry.kind == "delegation":
        finishes = entry.phase == "completed" or (entry.on_cancel == "finish" and not insist)
        if entry.committed is not None:
            return "committed"
        return "not adopted" if finishes and not (entry.adopt or entry.provisional) else None
    if entry.irreversible:
        return "irreversible"
    took_effect = entry_status.effect(entry) in ("kept", "attempted") or (
        entry.kind == "step" and entry.live and not entry.read_only
    )
    return "no undo" if entry.kind in ("step", "agent") and not entry.undo and took_effect else None
