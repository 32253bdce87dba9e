"""What a person may choose about a run's work: to keep it at a stop, to undo it later, to resume.

Kept work has been abandoned like the rest, and only owes no undo. So to undo it later is to stop
keeping it, and the usual rules then do the rest.
"""

from countermand.model import entry_status, journal, winddown
from countermand.model.entry import ActionEntry, Entry, RunEntry, only
from countermand.model.errors import UsageError, clip
from countermand.model.ledger import Ledger
from countermand.model.messages import CLIENT_REQUESTED, Order
from countermand.model.outcome import unclean
from countermand.model.text import some
from countermand.model.values import Decision, Keep, Reason
from countermand.model.views.forecast import Forecast, Left


def stop(
    ledger: Ledger, top: Entry, reason: Reason, stop_by: float, keep: Keep, now: float
) -> None:
    """Abandon `top` for a cancel or a failure, keeping what was asked, or what `keep_on` says."""
    keep = keep or (top is ledger.root and reason.code in ledger.root.keep_on)
    if keep and top.reason is None:
        paths = [f"{ledger.path(top)}/{each}" for each in ([""] if keep is True else keep)]
        names = list(filter(None, (path.strip("/") for path in paths)))
        note(ledger, Decision(verb="keep", names=names, by=reason.by, time=now))
    winddown.abandon(ledger, top, reason, stop_by, keep)


def note(ledger: Ledger, decision: Decision) -> None:
    made = ledger.root.decisions
    if not made or str(made[-1]) != str(decision):
        ledger.change(ledger.root, decisions=[*made, decision])


def find_all(ledger: Ledger, paths: list[str]) -> list[Entry]:
    """The work at these paths. Raises if the run has started none at one of them."""
    found = [ledger.find(path) for path in paths]
    for path, entry in zip(paths, found, strict=True):
        if entry is None or not _is_work(entry):
            known = [ledger.path(e) for e in ledger.subtree(ledger.root)[1:] if _is_work(e)]
            raise UsageError(
                f"{ledger.root.owner} has started nothing called {clip(path, 200)!r}; "
                f"it has started: {some(known) or 'nothing yet'}"
            )
    return [entry for entry in found if entry]


def _is_work(entry: Entry) -> bool:
    return entry.kind not in ("group", "question") and entry.phase not in ("queued", "unsent")


def check(ledger: Ledger, order: Order) -> None:
    """Raise unless this order can be carried out now. A client asks, and then the follow-up."""
    root, verb = ledger.root, order.decision.verb
    run, cannot = root.owner, f"cannot be {'undone' if verb == 'undo' else 'resumed'}"
    if root.resumed_by is not None and verb == "undo":
        raise UsageError(f"{run} {cannot}: {root.resumed_by} has resumed it, so undo that run")
    if root.settled_at is None:
        raise UsageError(f"{run} {cannot} while it is open; cancel it, or wait for it to settle")
    if verb == "resume" and root.verdict == "completed":
        raise UsageError(f"{run} {cannot}: it has completed")
    if root.is_committed:
        raise UsageError(f"{run} {cannot}: it has committed")
    if root.unclean is not None:
        raise UsageError(f"{run} {cannot} until the sweep, or `wind-down`, has seen to it")
    if faults := [ledger.path(entry) or run for entry in unclean(ledger, root)]:
        raise UsageError(
            f"{run} {cannot} until it is clean; see to {some(faults)} with `retry` or `resolve`"
        )
    for child in only(RunEntry, ledger.entries.values()) if verb == "resume" else ():
        if child.is_committed and child.phase != "completed":
            raise UsageError(f"{run} {cannot}: {ledger.path(child)} failed after its commit")
    find_all(ledger, order.decision.names)


def standing(ledger: Ledger, names: list[str]) -> list[ActionEntry]:
    """The effects of the named work, or of all, that are still there: the latest first."""
    keys = winddown.named(ledger, ledger.root, names or True)
    found = [
        entry
        for entry in only(ActionEntry, ledger.entries.values())
        if entry.key in keys
        and not entry.refused
        and (entry.detached or entry_status.effect(entry) in ("kept", "irreversible", "attempted"))
    ]
    return sorted(found, key=lambda entry: entry.order, reverse=True)


def _why_left(ledger: Ledger, entry: ActionEntry) -> str | None:
    if entry.is_irreversible:
        return "irreversible"
    if entry.detached:
        return "detached"
    if entry.undo is None:
        return "no undo"
    if ledger.owns(entry):
        return None
    return "committed" if any(e.is_committed for e in ledger.ancestors(entry)) else "not adopted"


def foresee_undo(ledger: Ledger, names: list[str]) -> Forecast:
    result, chosen = Forecast(answer="accepted"), standing(ledger, names)
    for entry in chosen:
        if why := _why_left(ledger, entry):
            result.leave.append(Left(name=ledger.path(entry), why=why))
        else:
            result.undo.append(ledger.path(entry))
    keys = {entry.key for entry in chosen}
    others = (entry for entry in reversed(standing(ledger, [])) if entry.key not in keys)
    result.keep = [ledger.path(entry) for entry in others if not _why_left(ledger, entry)]
    return result


def undo(ledger: Ledger, order: Order, now: float) -> None:
    decision = order.decision
    reason = Reason(code=CLIENT_REQUESTED, by=decision.by, note="it was undone later")
    chosen, left = standing(ledger, decision.names), foresee_undo(ledger, decision.names).leave
    is_guarded = ledger.root.superseded_by is not None
    for entry in ledger.owned(Entry):
        if entry.reason is None:
            ledger.change(entry, reason=reason, stop_by=now, keep=True)
    for entry in filter(ledger.owns, chosen):
        ledger.change(entry, reason=reason, keep=False, released=order.force and is_guarded)
        ledger.change(entry, wound_down=entry.declared == "undeclared")
    if left:
        named = some([f"{each.name} ({each.why})" for each in left])
        journal.warn(ledger, f"what cannot be undone still stands: {named}")
    note(ledger, decision.model_copy(update={"time": now}))


def is_reusable(entry: Entry) -> bool:
    """Whether it completed, and nothing has been done about it since."""
    is_untouched = not isinstance(entry, ActionEntry) or entry.undo_state is None
    is_whole = entry.phase == "completed" and entry.error is None and entry.resolved is None
    return is_untouched and is_whole


def foresee_resume(ledger: Ledger) -> Forecast:
    actions = only(ActionEntry, ledger.subtree(ledger.root))
    result = Forecast(answer="accepted", reuse=[*map(ledger.path, filter(is_reusable, actions))])
    for entry in actions:
        if entry.is_irreversible and entry.resolved is not None:
            result.leave.append(Left(name=ledger.path(entry), why="irreversible"))
    return result
