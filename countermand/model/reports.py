"""How news from agents and from child delegations changes a ledger.

The workflow and every reader of its history apply the same news through these functions.
"""

from countermand.model import names, sessions, winddown
from countermand.model.calls import Report
from countermand.model.entry import ActionEntry, Entry, RunEntry, StepEntry, TaskEntry, only
from countermand.model.ledger import Ledger, Snapshot
from countermand.model.messages import Notice
from countermand.model.transcript import Chunk
from countermand.model.unseen import held_by, note_unseen
from countermand.model.values import Spend

_UNPLACED = "its answer got no reply, and may have begun a task"
_FROM_A_CHILD = (
    "verdict",
    "committed",
    "late_cancel",
    "spend",
    "canceled_at",
    "stopped_at",
    "settled_at",
    "sessions",
)


def apply_report(ledger: Ledger, report: Report) -> list[Chunk]:
    """Apply one report. Gives the output in it that was news."""
    entry = ledger.entries[report.key]
    if isinstance(entry, ActionEntry) and report.undo_run is not None:
        spend = report.usage or entry.undo_spend.get(report.undo_run)
        ledger.change(entry, undo_spend=entry.undo_spend | {report.undo_run: spend})
        return []
    if isinstance(entry, ActionEntry) and (report.unseen or report.overruns):
        if report.unseen:
            note_unseen(ledger, entry, held_by(report.workers))
        note_overruns(ledger, entry, report.overruns)
        return []
    if isinstance(entry, TaskEntry):
        return _from_a_task(ledger, entry, report)
    if isinstance(entry, StepEntry) and report.attempt is not None:
        return _from_a_step(ledger, entry, report)
    if report.root_cancel is not None and entry.live:
        ledger.change(entry, caught=True)
    return ledger.write(entry, report.chunks)


def _from_a_task(ledger: Ledger, entry: TaskEntry, report: Report) -> list[Chunk]:
    if report.task_id not in (None, entry.task_id):
        current = not report.read_back and report.turn == entry.turn
        if entry.task_id is None or (entry.live and current):
            # Some agents take an answer as a new task. No stop so far has named this one.
            ledger.change(entry, task_id=report.task_id, told=False)
        elif entry.live:
            return []  # The task has been replaced, so its end is not this entry's.
        elif entry.answered and current:
            left = f"its answer started the task {report.task_id}, which was not stopped"
            ledger.change(entry, unclean=left)
    if report.session is not None:
        sessions.note(ledger, entry, report.session)
    known = {
        "protocol": report.protocol,
        "context_id": report.context_id,
        "obstacle": report.obstacle,
        "streaming": report.streaming,
    }
    ledger.change(entry, **{name: value for name, value in known.items() if value})
    if (report.caught or report.root_cancel is not None) and entry.live:
        ledger.change(entry, caught=True)
    if report.usage is not None:
        ledger.change(entry, spend=report.usage.at_least(entry.spend or Spend()))
    if report.placed and report.turn == entry.turn:
        ledger.change(entry, unplaced=False)
    if report.state == "canceled" and entry.unplaced:
        # Only the watcher that sent the answer can know whether it began another task.
        if not (report.read_back and entry.watched):
            _end(ledger, entry, report.model_copy(update={"unclean": report.unclean or _UNPLACED}))
    elif report.state in ("completed", "canceled", "failed"):
        _end(ledger, entry, report)
    elif report.turn == entry.turn and not report.read_back:
        # An earlier watcher may be alive yet, and what it says of the present is out of date.
        _carry_on(ledger, entry, report)
    if entry.task_id is not None and entry.phase in ("queued", "starting"):
        ledger.move(entry, "running")
    if report.read_back:
        ledger.set_aside(entry, report.chunks)
        return []
    return ledger.write(entry, report.chunks)


def note_overruns(ledger: Ledger, entry: ActionEntry, news: dict[str, bool]) -> None:
    """An attempt's end is final, whatever order the news comes in."""
    ended = {attempt: True for attempt, has_ended in entry.overruns.items() if has_ended}
    ledger.change(entry, overruns=entry.overruns | news | ended)


def _from_a_step(ledger: Ledger, step: StepEntry, report: Report) -> list[Chunk]:
    """The spend of all attempts adds up. The output is that of the latest alone."""
    assert report.attempt is not None
    latest = max(step.attempts, default=0)
    if report.turn in step.attempts and step.attempts[report.turn].final:
        return []
    attempts = step.attempts | {report.turn: report.attempt}
    total = sum(attempts.values(), Spend())
    ledger.change(step, attempts=attempts, spend=total if total.plain() else None)
    if report.turn < latest:
        return []
    earlier = ledger.transcript(step).chunks() if report.turn > latest else []
    emptied = [Chunk(id=chunk.id, replace=True) for chunk in earlier]
    return ledger.write(step, emptied + report.chunks)


def _end(ledger: Ledger, entry: TaskEntry, report: Report) -> None:
    assert report.state in ("completed", "canceled", "failed")
    if ledger.move(entry, report.state, killed=report.killed, unclean=report.unclean):
        error = entry.error
        if report.state == "failed":
            error = error or report.detail or "the agent reported a failure"
        elif report.state == "canceled" and not entry.caught:
            error = error or report.detail or "the agent canceled the task itself"
        ledger.change(entry, error=error, question=None, obstacle=None, refused=report.refused)
    if not report.read_back:
        # The stream may say what the agent left behind, where a read-back does not.
        ledger.change(entry, watched=False, last_word=True, unclean=entry.unclean or report.unclean)


def _carry_on(ledger: Ledger, entry: TaskEntry, report: Report) -> None:
    if not entry.live:
        return
    if report.holder not in (None, entry.holder):
        ledger.change(entry, holder=report.holder, told=False)
    if report.fault is not None:
        ledger.change(entry, error=entry.error or report.fault, watched=False)
    elif report.state in ("unsent", "resend"):
        _not_sent(ledger, entry, report)
    elif report.state == "input-required":
        ledger.move(entry, "waiting")
        ledger.change(
            entry,
            question=report.detail or "The agent needs more input.",
            question_id=report.question,
            choices=report.choices,
            watched=entry.holder is not None or report.moves_on,
            moves_on=report.moves_on,
        )
    elif report.state == "working":
        ledger.move(entry, "running", question=None)


def _not_sent(ledger: Ledger, entry: TaskEntry, report: Report) -> None:
    refusal = report.detail or "the agent refused the message"
    ledger.change(entry, watched=False)
    if entry.answered or (entry.begun and report.state == "unsent"):
        # Only this message failed to arrive. The next watcher finds the task as it was.
        if report.retry_in is None:
            ledger.change(entry, error=entry.error or refusal)
    elif entry.reason is not None:
        ledger.change(entry, in_doubt=entry.in_doubt or report.state == "resend")
        if not entry.in_doubt:
            ledger.move(entry, "unsent")
    else:
        in_doubt = entry.in_doubt or report.state == "resend"
        ledger.move(entry, "queued", in_doubt=in_doubt, task_id=None, holder=None)
        if report.state == "unsent" and report.retry_in is None:
            give_up_sending(ledger, entry, refusal)


def give_up_sending(ledger: Ledger, entry: TaskEntry, why: str) -> None:
    """Fail a queued send. It had no effect only if no attempt at it can have been accepted."""
    ledger.move(entry, "starting" if entry.in_doubt else "unsent", error=why)


def take_notice(ledger: Ledger, notice: Notice) -> None:
    """Apply what a child delegation says of itself."""
    child = ledger.get(RunEntry, notice.key)
    if child is None or child.settled_at is not None:
        return
    ledger.change(child, spend_below=notice.spend, asking=notice.asking, lease=notice.lease)
    if notice.ledger is not None:
        merge_child(ledger, notice.ledger)
        if child.verdict == "canceled":
            ledger.move(child, "canceled")  # It has closed, or this would not be here.


def merge_child(ledger: Ledger, below: Snapshot, is_on: names.IsOn = names.all_on) -> None:
    """Put a child's ledger under its entry in the parent's, replacing an earlier copy.

    Its entries stay its own, unless the parent adopts those that it leaves standing.
    """
    theirs = below.root
    child = ledger.entries[theirs.key]
    assert isinstance(child, RunEntry)
    ledger.change(child, **{name: getattr(theirs, name) for name in _FROM_A_CHILD})
    ledger.change(child, cause=theirs.reason, spend_below=None, asking=False)
    if theirs.verdict == "failed":
        ledger.change(child, error=theirs.error, error_at=theirs.error_at)
    adopted = child.adopt and winddown.can_be_adopted(child)
    # So that the parent's `undo` or `resume` finds it.
    passes_kept = theirs.settled_at is not None and theirs.verdict != "completed"
    passes_kept, taken = passes_kept and theirs.committed is None, list[str]()
    for entry in below.entries[1:]:
        known = ledger.entries.get(entry.key)
        moved = known is not None and known.owner != entry.owner
        if known and moved and not (_adopted_below(ledger, entry) and is_on(names.MERGE_PATCH)):
            # Adopted since, so the copy here is the newer. But workers report to the child.
            if isinstance(known, ActionEntry) and isinstance(entry, ActionEntry):
                note_overruns(ledger, known, entry.overruns)
            continue
        entry = entry.model_copy(update={"order": child.order + entry.order})
        is_theirs = entry.owner == theirs.owner
        if is_theirs and entry.is_kept and (passes_kept or adopted):
            entry.owner = child.owner
        elif is_theirs and adopted and winddown.is_left_standing(entry):
            taken += [entry.key] * (entry.reason is None)
            entry.owner, entry.reason, entry.stop_by = child.owner, child.reason, child.stop_by
            if winddown.is_undeclared(entry) and child.reason is not None:
                entry.wound_down = True
        if known is None:
            ledger.add(entry)
        else:
            ledger.change(known, **dict(entry))
    kept = winddown.named(ledger, child, child.to_keep)
    for key in filter(kept.__contains__, taken):
        ledger.change(ledger.entries[key], keep=True)
    for key, chunks in below.output.items():
        ledger.write(ledger.entries[key], chunks)
    if child.provisional and child.reason is not None and child.stop_by is not None:
        winddown.abandon(ledger, child, child.reason, child.stop_by, child.to_keep)  # It has lost.


def _adopted_below(ledger: Ledger, entry: Entry) -> bool:
    """Whether the copy in `ledger` is from before `entry` passed up the tree to its owner."""
    known = ledger.entries[entry.key]
    owners = (above.run_id for above in only(RunEntry, ledger.ancestors(known)))
    return next((run for run in owners if run in (known.owner, entry.owner)), None) == known.owner
