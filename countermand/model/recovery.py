"""What becomes of a ledger once its run has closed: orphans, take-overs and repairs."""

from typing import TypeGuard

from countermand.model import decisions, entry_status, journal, names, winddown
from countermand.model.entry import ActionEntry, Entry, RunEntry, TaskEntry, only
from countermand.model.errors import UsageError
from countermand.model.ledger import Ledger
from countermand.model.messages import ORPHANED, CancelRequest, ChildSnapshot, Repair
from countermand.model.outcome import unclean
from countermand.model.reports import merge_child
from countermand.model.values import Reason

UNSWEPT = "it ran no cleanup, and the sweep has yet to take it over"


def orphan(ledger: Ledger, how: str, closed_at: float) -> None:
    """Describe a run that closed without settling. Nothing in it has been stopped or undone."""
    root, error = ledger.root, f"it {how} before it had settled"
    reason = Reason(code=ORPHANED, note=error)
    winddown.abandon(ledger, root, reason, closed_at)
    ledger.change(root, verdict="failed", error=error, reason=reason, unclean=UNSWEPT)
    ledger.change(root, canceled_at=root.canceled_at or closed_at, settled_at=closed_at)
    ledger.move(root, "failed")
    for entry in filter(ledger.owns, ledger.entries.values()):
        if entry.live and entry.kind in ("branch", "group", "question"):
            ledger.move(entry, "canceled")
        elif entry.live and entry.on_cancel == "detach":
            ledger.change(entry, detached=True)
        elif entry.live:
            ledger.change(entry, overdue=True, told=False, obstacle=f"its run {how}")
        elif isinstance(entry, ActionEntry) and winddown.owes_undo(entry):
            ledger.change(entry, undo_state="held")


def strand(ledger: Ledger, why: str, cancels: list[CancelRequest]) -> None:
    """Describe an open run that no worker can take further."""
    root = ledger.root
    apply_unseen(ledger, cancels)
    actions = only(ActionEntry, ledger.entries.values())
    owed = sum(each.undo is not None and entry_status.is_unclean(each) for each in actions)
    undos = f"; undos owed: {owed}" if root.reason is not None else ""
    journal.warn(ledger, f"{root.owner} is stranded, for {why}{undos}")
    ledger.change(root, stranded=[root.owner])


def apply_unseen(ledger: Ledger, cancels: list[CancelRequest]) -> None:
    """Apply the cancels that are in a run's history, and that its code has not seen."""
    root = ledger.root
    for request in cancels:
        top = root if request.child is None else ledger.find(request.child)
        if top is root and root.verdict is None and root.committed is None:
            decisions.stop(ledger, root, request.reason, 0, request.keep, 0)
        elif top is not None and top is not root and ledger.owns(top) and not top.decided:
            ledger.change(top, on_cancel="cancel")
            decisions.stop(ledger, top, request.reason, 0, request.keep, 0)


def take_over(ledger: Ledger, stop_by: float) -> None:
    """Make a closed run's ledger ready for its follow-up. The run's activities ended with it."""
    if ledger.root.unclean == UNSWEPT:
        ledger.change(ledger.root, unclean=None)
    for entry in filter(ledger.owns, ledger.entries.values()):
        if isinstance(entry, TaskEntry):
            ledger.change(entry, watched=False)
        if entry.live and not entry.told and entry.reason is not None:
            ledger.change(entry, stop_by=stop_by)


def apply_snapshot(
    ledger: Ledger, snapshot: ChildSnapshot, is_on: names.IsOn = names.all_on
) -> None:
    """Lay what a child delegation's own history says over its entry."""
    child, below = ledger.entries.get(snapshot.key), snapshot.ledger
    if child is None:
        return  # To a reader, a reading can come before the run's last page, or after a lost one.
    if below is None:
        if child.phase == "starting" and ledger.root.settled_at is not None:
            ledger.move(child, "unsent")
        return
    merge_child(ledger, below, is_on)
    theirs = below.root
    if snapshot.closed and theirs.verdict is not None:
        ledger.change(child, unclean=theirs.unclean)
        ledger.move(child, theirs.verdict)


def unsettled_children(ledger: Ledger) -> list[RunEntry]:
    """The run's own child delegations whose histories may know more than this ledger does."""
    return [
        entry
        for entry in only(RunEntry, ledger.entries.values())
        if entry.run_id is not None
        and entry is not ledger.root
        and ledger.home(entry) is ledger.root
        and (entry.live or unclean(ledger, entry))
        and not entry.detached
        and entry.resolved is None
    ]


def path_at_home(ledger: Ledger, entry: Entry) -> str:
    """The path by which the delegation that started `entry` knows it."""
    return ledger.path(entry).removeprefix(ledger.path(ledger.home(entry))).lstrip("/")


def to_retry(ledger: Ledger, path: str | None) -> list[Entry]:
    """What `retry` acts on: one undo, or all that have failed or that only a newer run holds."""
    faults = unclean(ledger, ledger.root)
    if path is None:
        return [
            entry
            for entry in only(ActionEntry, faults)
            if entry.undo_state == "failed"
            or entry.undo_retry
            or winddown.is_held_for_a_newer_run(entry)
        ]
    entry = _unclean_entry(ledger, path)
    if not _may_be_retried(entry):
        raise UsageError(
            f"{path} has no undo that failed or is ready to run ({entry_status.detail(entry)}); "
            "once you have mended it by hand, record that with `countermand resolve`"
        )
    return [entry]


def to_resolve(ledger: Ledger, path: str) -> list[Entry]:
    return [_unclean_entry(ledger, path)]


def _unclean_entry(ledger: Ledger, path: str) -> Entry:
    faults = {ledger.path(e): e for e in unclean(ledger, ledger.root) if e is not ledger.root}
    if path not in faults:
        known = ", ".join(list(faults)[:20]) or "nothing"
        raise UsageError(f"{path!r} is not among what needs attention, which is: {known}")
    return faults[path]


def repair(ledger: Ledger, order: Repair) -> None:
    for entry in (ledger.entries[key] for key in order.keys if key in ledger.entries):
        if not ledger.owns(entry) or not entry_status.is_unclean(entry):
            continue
        if order.action == "resolve":
            by = f" (resolved by {order.by})" if order.by else ""
            ledger.change(entry, resolved=f"{order.note}{by}")
        elif _may_be_retried(entry) and (order.force or ledger.root.superseded_by is None):
            ledger.change(entry, undo_state=None, undo_retry=False, released=True)


def _may_be_retried(entry: Entry) -> TypeGuard[ActionEntry]:
    if not isinstance(entry, ActionEntry):
        return False
    return entry.undo_state in ("failed", "held") or entry.undo_retry


def is_undoing(ledger: Ledger) -> bool:
    """Whether any attempt at one of the run's own undos is known to be running."""
    return any(
        entry.undo_state == "running"
        or any(
            id.startswith(names.UNDO_ATTEMPT) for id, ended in entry.overruns.items() if not ended
        )
        for entry in ledger.owned(ActionEntry)
        if entry.resolved is None
    )


def supersede(ledger: Ledger, newer: str) -> None:
    """From here on, only a person can start one of the run's undos."""
    ledger.change(ledger.root, superseded_by=ledger.root.superseded_by or newer)
    for entry in ledger.owned(ActionEntry):
        ledger.change(entry, released=False, undo_retry=False)
