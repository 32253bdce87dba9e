"""What a reset leaves behind, and how the run that carries on takes it over.

Temporal's reset starts a run again from an earlier event. What the run had started since then is
in no ledger of the new run, and goes on. So the new run puts it under a branch of its own, which
it then winds down like any other that is no longer wanted.

Steps get new keys, except the run's own that have no undo, so that those act once. The run fails if
the point lies after a step that has since been undone, or while work that has since begun was
waiting for its turn, or before a child delegation that would act twice. It cannot cancel a child
delegation from before the point, so a later cancel settles unclean, and the follow-up stops that
child.
"""

from dataclasses import dataclass, field

from countermand.model import entry_status, names, winddown
from countermand.model.entry import ActionEntry, Entry, RunEntry, StepEntry, TaskEntry, entry_of
from countermand.model.ledger import Ledger
from countermand.model.messages import ORPHANED
from countermand.model.reports import note_overruns
from countermand.model.unseen import note_unseen
from countermand.model.values import Reason, UnseenAttempt

BRANCH = "before-reset"
REASON = Reason(code=ORPHANED, note="its run was reset to before it")
_NOT_STARTED = ("queued", "unsent")


@dataclass
class TakenOver:
    entries: list[Entry] = field(default_factory=list)
    conflict: str | None = None
    """Why the run's code cannot go on from where the reset has put it."""


def take_over(
    ledger: Ledger, old: Ledger, stop_by: float, is_on: names.IsOn = names.all_on
) -> TakenOver:
    """Bring into `ledger` all that `old`, the ledger that was cut off, has and it has not."""
    result, taken = TakenOver(), set[str]()
    barrier = winddown.commit_barrier(old, is_on)
    branch = _branch(ledger, old)
    for theirs in list(old.entries.values())[1:]:
        ours = ledger.entries.get(theirs.key)
        if ours is not None and not _started_since(ours, theirs):
            result.conflict = result.conflict or _compare(ledger, ours, theirs)
            if isinstance(ours, ActionEntry) and isinstance(theirs, ActionEntry):
                note_overruns(ledger, ours, theirs.overruns)
                if ledger.owns(ours) and _leaves_an_attempt(theirs) and is_on(names.UNSEEN_PATCH):
                    note_unseen(ledger, ours, _attempts_left(old, theirs, is_on))
            continue
        entry = _made_ready(old, theirs, stop_by)
        entry.behind_commit |= barrier is not None and theirs.order <= barrier
        if ours is not None:
            result.conflict = f"it was reset to before {ledger.path(ours)} had its turn"
            reason = ours.reason
            ledger.change(ours, **dict(entry))
            if reason is not None:
                winddown.abandon(ledger, ours, reason, stop_by)
        elif theirs.parent in taken or _is_in_own_scope(old, theirs):
            entry.order = branch.order + entry.order
            if theirs.parent not in taken:
                _attach(ledger, entry, branch)
            ledger.add(entry)
        else:
            continue  # It is below a child delegation that the run still has.
        taken.add(entry.key)
        result.entries.append(ledger.entries[entry.key])
        for chunk in old.transcript(theirs).chunks():
            ledger.publish(ledger.entries[entry.key], chunk)
    if branch.key in ledger.entries:
        winddown.abandon(ledger, branch, REASON, stop_by)
    ledger.change(ledger.root, cut_off=False)
    result.conflict = _with_a_resume(ledger, old, stop_by) or result.conflict
    return result


def _with_a_resume(ledger: Ledger, old: Ledger, stop_by: float) -> str | None:
    """What a resume has passed on must not get a second owner, or be reused a second time."""
    if (newer := old.root.resumed_by) is not None:
        ledger.change(ledger.root, resumed_by=newer)
        for entry in ledger.owned(Entry):
            if entry.key in old.entries and old.entries[entry.key].is_kept:
                ledger.change(entry, reason=entry.reason or REASON, stop_by=stop_by, keep=True)
        return f"{newer} has resumed it"
    claimed = (ledger.entries.get(e.key) for e in old.entries.values() if e.claimed)
    if any(ours is None or not ours.claimed or ours.reason is REASON for ours in claimed):
        return "it was reset to before it reused the work of the run that it resumes"
    return None


def lasting_work(ledger: Ledger, child: RunEntry) -> Entry | None:
    """What a cut-off child delegation has done that no undo takes back.

    Started again, the child would have new keys, and would do that twice.
    """
    for entry in ledger.subtree(child):
        if entry.is_committed:
            return entry
        if not isinstance(entry, ActionEntry):
            continue
        effect = entry_status.effect(entry)
        is_final = entry.is_irreversible and effect != "none"
        is_unadopted = not child.live and entry.owner not in (child.owner, child.run_id)
        if is_final or (is_unadopted and entry.undo is not None and effect == "kept"):
            return entry
    return None


def _branch(ledger: Ledger, old: Ledger) -> Entry:
    root = ledger.root
    earlier = sum(entry.target == BRANCH for entry in ledger.children(root))
    last = max((entry.order[0] for entry in ledger.entries.values() if entry.order), default=0)
    return Entry(
        key=f"{root.key}.reset-{old.root.execution}",
        kind="branch",
        name=f"{BRANCH}-{earlier + 1}" if earlier else BRANCH,
        target=BRANCH,
        parent=root.key,
        order=(last + 1, 0),
        owner=root.owner,
        phase="canceled",
    )


def _attach(ledger: Ledger, entry: Entry, branch: Entry) -> None:
    if branch.key not in ledger.entries:
        ledger.add(branch)
    entry.parent = branch.key
    names = {member.name for member in ledger.members(branch)}
    while entry.name in names:  # They may come from several scopes.
        entry.name += "+"


def _started_since(ours: Entry, theirs: Entry) -> bool:
    """A cancel that has come since the reset has made ours `unsent`."""
    return ours.phase in _NOT_STARTED and theirs.phase not in _NOT_STARTED


def _leaves_an_attempt(entry: ActionEntry) -> bool:
    """Temporal hands the step out again, and only an undo would account for the old attempt."""
    is_activity = isinstance(entry, StepEntry) and entry.raw in (None, "activity")
    return is_activity and entry.undo is None and (entry.phase == "running" or entry.unseen)


def _attempts_left(old: Ledger, theirs: ActionEntry, is_on: names.IsOn) -> list[UnseenAttempt]:
    if (theirs.unseen and not theirs.unseen_attempts) or not is_on(names.TRACE_PATCH):
        return []
    pending = UnseenAttempt(run=old.root.owner, execution=old.root.execution)
    return theirs.unseen_attempts + [pending] * (theirs.phase == "running")


def _is_in_own_scope(ledger: Ledger, entry: Entry) -> bool:
    return all(e is ledger.root or e.kind != "delegation" for e in ledger.ancestors(entry))


def _compare(ledger: Ledger, ours: Entry, theirs: Entry) -> str | None:
    """For work that began before the point of the reset, and so is in both ledgers."""
    if ours.live and theirs.phase not in _NOT_STARTED:
        ledger.change(ours, begun=True)
    if isinstance(ours, TaskEntry) and isinstance(theirs, TaskEntry):
        _learn_of_later_messages(ledger, ours, theirs)
    is_undone = isinstance(theirs, ActionEntry) and theirs.undo_state not in (None, "held")
    if ours.reason is None and is_undone:
        return f"it was reset to after {ledger.path(ours)}, which has since been undone"
    return None


def _learn_of_later_messages(ledger: Ledger, ours: TaskEntry, theirs: TaskEntry) -> None:
    """The history that was cut off may have sent the task again, or answered it."""
    ledger.change(
        ours,
        in_doubt=ours.in_doubt or theirs.in_doubt,
        lost_answer=ours.lost_answer or theirs.lost_answer or theirs.unplaced,
        unclean=ours.unclean or theirs.unclean,
    )
    if ours.live and theirs.task_id is not None:
        ledger.change(ours, task_id=theirs.task_id, protocol=theirs.protocol)
    if ours.phase == "unsent" and ours.in_doubt:
        ledger.change(ours, phase="starting")


def _made_ready(old: Ledger, theirs: Entry, stop_by: float) -> Entry:
    """A copy for its new owner, which has yet to tell it anything."""
    entry = entry_of(theirs.plain())
    if not old.owns(theirs):
        return entry
    entry.keep = False
    if entry.live and entry.reason is not None:
        entry.told, entry.overdue, entry.obstacle, entry.stop_by = False, False, None, stop_by
    if isinstance(entry, TaskEntry):
        entry.watched = False
    if isinstance(entry, ActionEntry):
        if entry.undo_state in ("held", "failed"):
            entry.undo_state = None
        if entry.undo_retry:
            entry.undo_retry = False
    return entry
