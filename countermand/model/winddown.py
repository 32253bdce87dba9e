"""The wind-down rules: stop, check, undo, settle.

`abandon` marks a subtree as unwanted. `plan` then says, as often as it is asked, what to do next
about every such subtree. The subtree may be a whole run, a race's loser or one failed step, and
the caller may be the run itself or whoever takes over after it.
"""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeGuard

from countermand.model import names
from countermand.model.entry import ActionEntry, Entry, RunEntry, TaskEntry, only
from countermand.model.entry_status import effect, is_unclean
from countermand.model.ledger import Ledger
from countermand.model.states import HAPPENED, LIVE
from countermand.model.undo_order import UndosAhead
from countermand.model.values import Keep, Reason

LEAST_GRACE = 1.0
"""However late a stop is sent, it gets this long to arrive and be checked."""
LINGER = 1.0
"""How long a watcher gets to hand in its last output, once a read-back has seen the end."""
CHILD_SLACK = 5.0
"""How long after the stop time a child delegation gets to say that it is still undoing."""
LEASE = 15.0
"""How much longer a child delegation is awaited, each time that it is seen to be getting on."""
_TOO_LATE = "its undo could overwrite the work of"


@dataclass
class Plan:
    tell: list[Entry] = field(default_factory=list)
    """Ask these to stop."""
    undo: list[ActionEntry] = field(default_factory=list)
    """Run the undos of these."""
    wake_at: float | None = None
    """Ask again then, even if nothing has changed."""

    def wait_until(self, time: float) -> None:
        self.wake_at = time if self.wake_at is None else min(self.wake_at, time)


def abandon(ledger: Ledger, top: Entry, reason: Reason, stop_by: float, keep: Keep = False) -> None:
    """Give `top` and all below it this `reason`. The first one wins, and so does its `keep`."""
    kept = named(ledger, top, keep)
    for entry in filter(ledger.owns, ledger.subtree(top)):
        if entry.reason is None:
            ledger.change(entry, reason=reason, stop_by=stop_by, keep=entry.key in kept)
            if isinstance(entry, RunEntry) and isinstance(keep, list):
                ledger.change(entry, keep_below=_paths_in(ledger, entry, top, keep))
            if entry.phase == "queued":
                in_doubt = isinstance(entry, TaskEntry) and entry.in_doubt
                ledger.move(entry, "starting" if in_doubt else "unsent")
        if is_undeclared(entry) and entry is not top:
            ledger.change(entry, wound_down=True)
        # A child that completed and then lost its race passes its undos up, to be run here.
        if isinstance(entry, RunEntry) and entry.provisional and can_be_adopted(entry):
            for below in ledger.subtree(entry)[1:]:
                if below.owner == entry.run_id and is_left_standing(below):
                    ledger.change(below, owner=entry.owner)


def named(ledger: Ledger, top: Entry, keep: Keep) -> set[str]:
    """The keys of the work at these paths below `top`, and of all below that."""
    found = [ledger.find(path, top) for path in keep] if isinstance(keep, list) else [top] * keep
    return {entry.key for each in found if each for entry in ledger.subtree(each)}


def _paths_in(ledger: Ledger, child: RunEntry, top: Entry, paths: list[str]) -> list[str]:
    start = f"{ledger.path(child).removeprefix(ledger.path(top))}/".lstrip("/")
    return [path.removeprefix(start) for path in paths if path.startswith(start)]


def is_left_standing(entry: Entry) -> bool:
    """Whether its own run has done nothing about it."""
    return entry.reason is None or is_undeclared(entry)


def is_undeclared(entry: Entry) -> TypeGuard[ActionEntry]:
    return isinstance(entry, ActionEntry) and entry.declared == "undeclared"


def can_be_adopted(child: RunEntry) -> bool:
    """Whether a child delegation has closed with effects that stand, and may be undone."""
    return child.verdict == "completed" and child.settled_at is not None and child.committed is None


def plan(ledger: Ledger, now: float, is_on: names.IsOn = names.all_on) -> Plan:
    """Decide what comes next, and note in the ledger that it has been decided."""
    result = Plan()
    for top in list(ledger.unwinding.values()):
        entries = _owned(ledger, top) if ledger.top(top) is top else []
        goes_on = bool(entries) and (
            _stop_all(ledger, top, entries, now, result)
            or _undo_next(ledger, top, only(ActionEntry, entries), is_on, result)
        )
        if not goes_on:
            ledger.unwinding.pop(top.key, None)
            ledger.revision += 1  # A gather or a race may be waiting for this.
    return result


def _owned(ledger: Ledger, top: Entry) -> list[Entry]:
    owner = ledger.root.owner
    return [entry for entry in ledger.subtree(top) if entry.owner == owner]


def _stop_all(ledger: Ledger, top: Entry, entries: list[Entry], now: float, result: Plan) -> bool:
    """See to the stopping of one subtree. True while its undos must wait for that."""
    lingering = {each.key for each in ledger.every(ActionEntry) if each.overruns}
    lingering |= {each.key for each in ledger.every(TaskEntry) if each.watched}
    busy = [e for e in entries if e.phase in LIVE or e.key in lingering]
    awaited = [entry for entry in busy if _stopping(ledger, entry, now, result)]
    if top is ledger.root and ledger.root.stopped_at is None and not any(e.live for e in awaited):
        ledger.change(top, stopped_at=now)
    return bool(awaited)


def _undo_next(
    ledger: Ledger, top: Entry, entries: list[ActionEntry], is_on: names.IsOn, result: Plan
) -> bool:
    """Begin the undos whose turn has come. False once none is running."""
    ahead = UndosAhead(ledger, top)
    for entry in entries:
        if entry.undo_state == "running":
            ahead.add(entry)
    # After a commit, whether an undo may run at all depends on how the later ones have ended.
    committed = top is ledger.root and top.is_committed
    barrier = commit_barrier(ledger, is_on) if committed else None
    owed = () if ahead.hold_up_all else filter(owes_undo, entries)
    for entry in sorted(owed, key=attrgetter("order"), reverse=True):
        if ahead.hold_up_all or (ahead and committed):
            break
        if ahead.hold_up(entry):
            ahead.add(entry)
            continue
        if ahead and not is_on(names.OVERLAP_PATCH):
            break
        held = (
            entry.behind_commit
            or (barrier is not None and entry.order <= barrier)
            or (entry.wait_for_clean and not _clean_after(ledger, entry))
        )
        if held and not entry.released:
            ledger.change(entry, undo_state="held", undo_retry=False)
        elif (newer := ledger.root.superseded_by) is not None and not entry.released:
            why = f"{_TOO_LATE} {newer}, which has its key"
            ledger.change(entry, undo_state="held", undo_error=why)
        else:
            ledger.change(entry, undo_state="running", undone_after=sum(entry.overruns.values()))
            result.undo.append(entry)
            ahead.add(entry)
    return bool(ahead)


def _stopping(ledger: Ledger, entry: Entry, now: float, result: Plan) -> bool:
    """See to the stopping of one entry. True while the undos must wait for it."""
    if not entry.live:
        return isinstance(entry, ActionEntry) and (
            _awaits_overrun(entry, now, result) or _awaits_last_output(ledger, entry, now, result)
        )
    if entry.detached or entry.resolved is not None:
        return False
    assert entry.stop_by is not None
    if not entry.told:
        stop_by = max(entry.stop_by, now + LEAST_GRACE)
        ledger.change(entry, caught=True, told=True, overdue=False, stop_by=stop_by)
        if entry.on_cancel == "cancel":
            result.tell.append(entry)
    deadline = entry.stop_by
    if isinstance(entry, RunEntry) and entry is not ledger.root:
        deadline = max(deadline + CHILD_SLACK * (entry.on_cancel == "cancel"), entry.lease or 0)
    if entry.on_cancel == "detach" and (entry.phase != "starting" or now >= deadline):
        ledger.change(entry, detached=True)
    elif now >= deadline and (entry.kind == "branch" or entry is ledger.root):
        # Workflow code that will not return can start nothing, so it is as good as stopped.
        ledger.move(entry, "canceled")
    elif now >= deadline:
        ledger.change(entry, overdue=True)
    elif not entry.overdue:
        result.wait_until(deadline)
        return True
    return False


def _awaits_overrun(entry: ActionEntry, now: float, result: Plan) -> bool:
    until = entry.stop_by or 0
    if waits := entry.is_overrunning and entry.resolved is None and now < until:
        result.wait_until(until)
    return waits


def _awaits_last_output(ledger: Ledger, entry: Entry, now: float, result: Plan) -> bool:
    if not (isinstance(entry, TaskEntry) and entry.watched and entry.streaming):
        return False
    until = entry.linger_until or now + LINGER
    if now < until:
        with ledger.quietly():
            ledger.change(entry, linger_until=until)
        result.wait_until(until)
    return now < until


def is_held_for_a_newer_run(entry: ActionEntry) -> bool:
    """And for no other reason."""
    return entry.undo_state == "held" and (entry.undo_error or "").startswith(_TOO_LATE)


def owes_undo(entry: ActionEntry) -> bool:
    """Its undo has yet to run, and it has ended, so the undo cannot overtake it."""
    return (
        entry.undo is not None
        and entry.phase in HAPPENED
        and (entry.undo_state in (None, "held") or _is_due_again(entry))
        and entry.resolved is None
        and not (entry.refused or entry.is_kept)
    )


def _is_due_again(entry: ActionEntry) -> bool:
    """An undo that itself overruns every time is left to the follow-up's slower tries."""
    if not entry.is_overtaken or entry.is_overrunning:
        return False
    has_attempts = entry.undo_retry and len(entry.overruns) < entry.undo_attempts
    return entry.undo_state == "done" or (entry.undo_state == "failed" and has_attempts)


def _clean_after(ledger: Ledger, entry: Entry) -> bool:
    """Whether all that came after `entry` in its scope has stopped and been undone."""
    scope = next(
        above
        for above in ledger.ancestors(entry)
        # A scope that completed has passed its undos on to the one around it.
        if above is ledger.root or (above.kind != "group" and above.phase != "completed")
    )
    return not any(
        later.order > entry.order and later.reason is not None and is_unclean(later)
        for later in ledger.subtree(scope)
    )


def commit_barrier(ledger: Ledger, is_on: names.IsOn = names.all_on) -> tuple[int, ...] | None:
    """The order of the last thing that has, or may have, taken effect since the commit.

    Undoing it or anything before it could leave the customer charged and with nothing.
    """
    if ledger.root.committed is None:
        return None
    since = (ledger.root.committed,)
    return max(
        (
            entry.order
            for entry in ledger.subtree(ledger.root)
            if entry.order >= since and _took_effect(entry, is_on)
        ),
        default=None,
    )


def _took_effect(entry: Entry, is_on: names.IsOn) -> bool:
    if entry.resolved is not None:
        return True  # The operator may have finished it by hand, rather than undone it.
    if not isinstance(entry, ActionEntry):
        return entry.kind == "delegation" and is_unclean(entry)
    if entry.undo_state == "done":
        return False
    if entry.undo is not None and owes_undo(entry):
        return entry.phase == "completed"
    if effect(entry) == "attempted":
        return (entry.overdue and entry.phase == "canceled") or is_on(names.ATTEMPTED_PATCH)
    return effect(entry) != "none"
