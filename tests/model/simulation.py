"""Drives the pure model as a workflow does, over a random tree and a random order of events.

As in Temporal, news comes in batches. The workflow takes a batch's signals before its results,
while a reader of history takes them in order, and sees the journal's page only after them.
"""

from dataclasses import dataclass, field
from functools import partial

from countermand.model import recovery, winddown
from countermand.model.entry import ActionEntry, Entry, RunEntry, class_of
from countermand.model.ledger import Ledger
from countermand.model.messages import ChildSnapshot, Notice, Repair
from countermand.model.outcome import outcome_of, unclean
from countermand.model.reports import apply_report, take_notice
from countermand.model.values import Reason
from countermand.model.views.events import EventBuilder
from tests.model import promises
from tests.model.cases import Tape
from tests.model.world import Child, Fact, Task

GRACE = 30.0


@dataclass
class Batch:
    signals: list = field(default_factory=list)
    results: list = field(default_factory=list)
    code: list = field(default_factory=list)
    history: list = field(default_factory=list)


class Simulation:
    def __init__(self, content):
        self.tape, self.now = Tape(content), 0.0
        self.ledger = Ledger(RunEntry(key="r", kind="delegation", owner="run", phase="running"))
        self.reader = EventBuilder()
        self.facts: dict[str, Fact] = {}
        self.undoing: list[Entry] = []
        self.reasons: dict[str, Reason] = {}
        self.kept = set()
        """The keys of the work that a cancel has asked to keep, and no later undo has named."""
        self.heard = []
        """Every report that reached history."""
        self.orders = []
        """Every stop and undo, in order."""
        self.outcomes = []
        self.following = False
        self.wake_at = None
        self._batch = Batch()
        self._ending = set()
        self._tasks = 0
        self.ledger.moment = lambda: self._tasks

    @property
    def root(self):
        return self.ledger.root

    def play(self):
        tape = self.tape
        for _ in range(tape.one(1, 2, 3, 4)):
            self._start()
        self._task()
        for _ in range(tape.one(*range(4, 16))):
            if self._is_over():
                break
            self._events()
            self._task()
        if not self._is_over() and tape.once_in(4):
            self._events(seen=False)
            recovery.orphan(self.reader.ledger, "was terminated", self.now)
        else:
            self._settle()
        self._record(self.reader.ledger)
        if not self.outcomes[-1].clean:
            self._follow_up()
        return self

    # The three lives of a ledger.

    def _is_over(self):
        return not self.root.live and not self.ledger.unwinding

    def _settle(self):
        """Nobody answers any more, except the undos."""
        self._cancel() if self.root.committed is None else self._unwind("failed")
        began = self.now
        self._task()
        while not self._is_over():
            promises.settling_is_bounded(self, began)
            if self.undoing:
                self._undo_ends()
            else:
                self.now = self.wake_at
            self._task()
        self.ledger.change(self.root, settled_at=self.now)
        self.reader.page(self.ledger.turn_page())
        self._record(self.ledger)
        promises.history_says_the_same(self)

    def _follow_up(self, obey=lambda: None):
        estate = self.reader.ledger.snapshot()
        self.reader.ledger = Ledger.restore(estate.model_copy(deep=True))
        self.ledger, self.following, self.undoing = Ledger.restore(estate), True, []
        self.ledger.moment = lambda: self._tasks
        recovery.take_over(self.ledger, self.now + GRACE)
        for entry in self.ledger.owned(ActionEntry):
            if entry.undo_state == "running":
                self.ledger.change(entry, undo_state=None)
        obey()
        self._task()
        for turn in range(200):
            if not unclean(self.ledger, self.root):
                self._record(self.ledger)
                promises.history_says_the_same(self)
                return
            self._events() if turn < 3 else self._mend()
            self._task()
        raise AssertionError(f"the follow-up never ends: {outcome_of(self.ledger)}")

    def _mend(self):
        """The world comes right, and an operator sees to what will not by itself."""
        ledger, faults = self.ledger, unclean(self.ledger, self.root)
        if self.undoing:
            return self._undo_ends(works=True)
        for child in recovery.unsettled_children(ledger):
            if child.live or not all(map(ledger.owns, unclean(ledger, child))):
                return self._look_in(self.facts[child.key])
        entry = next((each for each in faults if each.live), faults[0])
        fact = self.facts[entry.key]
        if entry.live and entry.kind == "step":
            fact.working = False
            return ledger.move(entry, "canceled")
        if entry.live and fact.happened:
            fact.stop()
            return self._report(fact.read_back(), self._batch.results)
        if self.wake_at is not None:
            self.now = self.wake_at
            return None
        action = "retry" if getattr(entry, "undo_state", None) == "failed" else "resolve"
        return recovery.repair(ledger, Repair(action=action, keys=[entry.key], note="by hand"))

    def _look_in(self, child):
        child.settle("canceled") if child.working else child.mend()
        sighting = ChildSnapshot(key=child.key, ledger=child.ledger.snapshot(), closed=True)
        recovery.apply_snapshot(self.reader.ledger, sighting.model_copy(deep=True))
        with self.ledger.applying_news([child.key]):
            recovery.apply_snapshot(self.ledger, sighting)

    def _record(self, ledger):
        self.outcomes.append(outcome := outcome_of(ledger))
        if ledger.root.resumed_from is None:
            promises.nothing_produced_is_thrown_away(self, ledger, outcome)
        promises.no_more_is_claimed_than_is_known(self, ledger, outcome)

    # What happens.

    def _events(self, seen=True):
        moves = [self._progress] * 9 + [self._undo_ends] * 3 + [self._wait]
        if not self.following:
            batch, code = self._batch, [self._start] * 3 + [self._drop, self._conclude]
            moves += [partial(batch.code.append, move) for move in code]
            moves += [partial(batch.signals.append, m) for m in (self._cancel, self._drop)]
        for _ in range(self.tape.one(1, 2, 3, 4)):
            self.tape.one(*moves if seen else [self._progress])()
        if not seen:
            self._read_history()

    def _own(self):
        return [entry for entry in self.ledger.entries.values() if self.ledger.owns(entry)]

    def _start(self):
        tape = self.tape
        scopes = [e for e in self._own() if e.kind == "branch" or e is self.root]
        scope = tape.one(*scopes)
        if scope.reason is not None or not scope.live:
            return
        kind = tape.one("step", "agent", "agent", "step", "branch", "delegation")
        fields = {}
        if kind in ("agent", "delegation"):
            fields["on_cancel"] = tape.one(*["cancel"] * 5, "finish", "detach")
        if fields.get("on_cancel") != "detach":
            if kind == "delegation":
                fields |= tape.one({"adopt": True}, {"provisional": True}, {})
            elif kind != "branch" and not tape.once_in(4):
                fields |= {"undo": "undo", "wait_for_clean": tape.once_in(4)}
            elif kind == "step":
                fields["irreversible"] = tape.once_in(2)
        self._add(scope, kind, fields)

    def _add(self, scope, kind, fields):
        number = len(self.ledger.entries)
        key = f"{kind}{number}"
        where = {"key": key, "name": key, "parent": scope.key, "order": (number,), "owner": "run"}
        self.ledger.add(class_of(kind)(kind=kind, **where | fields))

    def _progress(self):
        tape, batch = self.tape, self._batch
        entries = [
            e
            for e in self._own()
            if e.key in self.facts and (e.live or getattr(e, "watched", False))
        ]
        if not entries:
            return
        entry = tape.one(*entries)
        fact = self.facts[entry.key]
        if entry.kind == "agent":
            if report := fact.move(tape):
                last = report.read_back or report.state != "working"
                self._report(report, batch.results if last and tape.once_in(2) else batch.signals)
        elif entry.key in self._ending:
            return
        elif entry.kind == "step" and fact.working:
            end = tape.one("completed", "completed", "failed", "canceled", "unsent")
            fact.working = False
            fact.happened = end == "completed" or (end != "unsent" and tape.once_in(2))
            # An attempt that has timed out may work on. An undo must refuse it, if there is one.
            fact.working = unseen = end == "failed" and not entry.undo and tape.once_in(3)
            batch.results.append(partial(self.ledger.move, entry, end, unseen=unseen))
            self._ending.add(entry.key)
        elif fact.working and not self.following:
            verdict = tape.one("completed", "completed", "failed", *["canceled"] * 3 * fact.told)
            fact.settle(verdict, undo_works=not tape.once_in(3))
            notice = Notice(key=entry.key, ledger=fact.ledger.snapshot())
            batch.history.append(partial(self.reader.notice, notice))
            batch.signals.append(partial(self._notice, notice))
        elif entry.kind == "delegation" and entry.verdict is not None:
            batch.results.append(partial(self.ledger.move, entry, entry.verdict))

    def _report(self, report, way):
        self.heard.append(report)
        self._batch.history.append(partial(self.reader.reports, [report]))
        way.append(partial(self._hear, report))

    def _hear(self, report):
        with self.ledger.applying_news([report.key]):
            apply_report(self.ledger, report)
        entry = self.ledger.entries[report.key]
        if entry.phase == "queued" and report.turn == entry.turn:
            self.ledger.change(entry, turn=entry.turn + 1)

    def _notice(self, notice):
        with self.ledger.applying_news([notice.key]):
            take_notice(self.ledger, notice)

    def _undo_ends(self, works=False):
        if self.undoing:
            entry = self.undoing.pop(self.tape.one(*range(len(self.undoing))))
            works = works or not self.tape.once_in(4)
            self.facts[entry.key].undos += works
            state = "done" if works else "failed"
            self._batch.results.append(partial(self.ledger.change, entry, undo_state=state))

    def _wait(self):
        self.now += self.tape.one(0.5, 2, GRACE + 10)

    def _cancel(self):
        if self.root.committed is None:
            self._unwind("canceled")

    def _unwind(self, verdict):
        if self.root.verdict is None:
            self.ledger.change(self.root, verdict=verdict, canceled_at=self.now)
            self._abandon(self.root, "client-requested")
        elif self.root.reason is not None:
            promises.a_repeat_changes_nothing(self)

    def _abandon(self, entry, code):
        winddown.abandon(self.ledger, entry, Reason(code=code), self.now + GRACE)

    def _drop(self):
        """A lost race, a time-out, or `cancel --child`."""
        entry = self.tape.one(*self._own())
        if entry is not self.root and self.ledger.entries[entry.parent].live:
            self._abandon(entry, "superseded")

    def _conclude(self):
        """A scope's code commits, returns or raises."""
        scope = self.tape.one(*[e for e in self._own() if e.kind == "branch" or e is self.root])
        if scope.reason is not None or not scope.live:
            return
        below = self.ledger.subtree(scope)[1:]
        busy = self.ledger.unwinding or any(not e.decided for e in below)
        if busy and scope is self.root:
            self._unwind("failed")
        elif busy:
            self.ledger.move(scope, "failed", error="it raised")
        elif scope is self.root and scope.committed is None and self.tape.once_in(2):
            self.ledger.change(scope, committed=len(self.ledger.entries))
        else:
            verdict = {"verdict": "completed"} if scope is self.root else {}
            self.ledger.move(scope, "completed", **verdict)

    # One workflow task.

    def _read_history(self):
        for read in self._batch.history:
            read()

    def _task(self):
        self._read_history()
        batch, self._batch, ledger = self._batch, Batch(), self.ledger
        for take in batch.signals + batch.results + batch.code:
            take()
        revision = None
        while revision != ledger.revision:
            revision = ledger.revision
            for entry in self._own():
                has_failed = entry.decided and not (entry.succeeded or entry.is_inherited)
                if has_failed and entry.reason is None:
                    ledger.change(entry, on_cancel="cancel")
                    self._abandon(entry, "dependency-failed")
            self._carry_out(winddown.plan(ledger, self.now))
        promises.the_first_reason_stays(self)
        promises.all_are_told_at_once(self)
        for entry in self._own():
            if entry.phase == "queued":
                promises.nothing_unwanted_starts(self, entry)
                if not self.tape.once_in(4):
                    self._launch(entry)
        if page := ledger.turn_page():
            self.reader.page(page)
        self._tasks += 1

    def _carry_out(self, plan):
        self.wake_at = plan.wake_at
        for entry in plan.tell:
            self.orders.append(("stop", entry.key))
            if entry.key in self.facts:
                self.facts[entry.key].told = True
                self.facts[entry.key].keeps = entry.kind == "delegation" and entry.to_keep
            elif not self.tape.once_in(8):  # Or else its code swallows the cancel, and hangs.
                self.ledger.move(entry, "canceled")
        for entry in plan.undo:
            promises.an_undo_has_its_turn(self, entry)
            self.orders.append(("undo", entry.key))
            self.undoing.append(entry)

    def _launch(self, entry):
        if entry.kind == "agent":
            task = self.facts.setdefault(entry.key, Task(entry.key))
            promises.no_silent_second_task(task)
            self.ledger.move(entry, "starting", turn=entry.turn + 1, watched=True)
            task.turn, task.sending, task.may_send = entry.turn, True, False
            return
        self.ledger.move(entry, "running")
        if entry.kind == "step":
            self.facts[entry.key] = Fact(entry.key, working=True)
        elif entry.kind == "delegation":
            self.ledger.change(entry, run_id=f"run/{entry.key}")
            child = self.facts[entry.key] = Child(entry.key, working=True)
            self.facts[child.step.key] = child.step
