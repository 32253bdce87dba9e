"""A run that resumes another: it decides, for each piece of work, between reuse and a new start.

Claims take no time, so the code runs on through all that it can reuse. Work that must really run
waits until the code has gone quiet, and until all that nobody has claimed has been undone.

A yes is reused even if the call that it allowed must run again. A child delegation, or a step with
effect calls, that was cut short starts again and claims its own calls. Inside a step, a read-only
call always runs, and so does one whose return type cannot restore its result. If an undo of the
unclaimed work fails, the run fails and starts nothing. A run that is blocked stops with all still
kept.
"""

import asyncio
import base64
import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from countermand.addons.resume import rules
from countermand.model import entry_status, names
from countermand.model.entry import ActionEntry, Entry, RunEntry, StepEntry, TaskEntry, only
from countermand.model.messages import SUPERSEDED, Resumes
from countermand.model.states import ENDED
from countermand.model.values import Reason, Spend
from countermand.saga import payloads
from countermand.saga.recovery import READING
from countermand.saga.run import RunHooks, RunState, Turn

_UNCLAIMED = Reason(code=SUPERSEDED, note="the run that resumes it did not reuse it")
_HELD = f"{rules.BRANCH}-calls"
_CLAIMS_A_TASK = 100
"""More could take so long on a busy machine that the workflow would be taken for deadlocked."""


def values_of(arguments: Iterable[Payload]) -> list[Any]:
    return [
        json.loads(each.data)
        if each.metadata.get("encoding", b"").startswith(b"json/")
        else hashlib.sha256(each.data).hexdigest()
        for each in arguments
    ]


class Resume(RunHooks):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._ledger, self._scheduler = run.ledger, run.scheduler
        memo = workflow.memo_value(names.RESUMES, None)
        self._resumes = Resumes.model_validate(memo) if memo else None
        self._results: dict[str, str] = {}
        self._by_path: defaultdict[str, list[Entry]] = defaultdict(list)
        self._irreversible: list[ActionEntry] = []
        self._said_spent = Spend()
        self._held: dict[str, Entry] = {}
        """By the key of a step that runs again: the branch with the calls that it may claim."""
        self._new: deque[Turn] = deque()
        self._to_run: list[Turn] = []
        self._undoing: list[Entry] = []
        self._task, self._claims = 0, 0

    # Taking over.

    def begin(self) -> None:
        if self._resumes is None:
            return
        if self._resumes.key is None:
            self._ledger.change(self.run.root, resumed_from=self._resumes.run)
        self._scheduler.frozen.add(self)
        read = self._scheduler.control(
            names.READ_RESUMED, self._resumes.plain(), start_to_close_timeout=READING
        )
        self._scheduler.follow(read, self._take_over)

    def _take_over(self, read: asyncio.Future[Any]) -> None:
        ledger, root = self._ledger, self.run.root
        inheritance = rules.Inheritance.model_validate(read.result())
        if (branch := rules.branch_of(ledger)) is None:  # Or else it has continued as new since.
            branch = rules.take_over(ledger, inheritance)
            if root.reason is not None:
                self._scheduler.abandon(branch, root.reason, root.stop_by, keep=root.keep)
            elif inheritance.lost is not None:
                self.run.fail(f"it cannot resume {root.resumed_from}: {inheritance.lost}")
        self._results = inheritance.results
        self._index(ledger.subtree(branch)[1:])
        self._irreversible = rules.irreversible([*inheritance.elsewhere, *ledger.subtree(branch)])
        self._said_spent = inheritance.said_spent
        self._scheduler.frozen.remove(self)
        self._scheduler.deciders.append(self._decide)

    def _index(self, inherited: list[Entry]) -> None:
        for entry in inherited:
            self._by_path[rules.path(self._ledger, entry)].append(entry)

    # Turns.

    def before_start(self, turn: Turn) -> bool:
        if self._resumes is not None:
            self._new.append(turn)
            self._scheduler.post(lambda: None)
        return self._resumes is not None

    def to_count(self, amount: Spend) -> Spend:
        """Until some work has really run, the code only says again what it has said before."""
        branch = rules.branch_of(self._ledger) if self._resumes else None
        if branch is None or branch.reason is not None:
            return amount
        said, self._said_spent = self._said_spent, rules.less(self._said_spent, amount)
        return rules.less(amount, said)

    async def before_end(self) -> None:
        if self._resumes is not None:
            done: list[object] = []
            self._to_run.append(Turn(self.run.root, list, done.append))
            await self._scheduler.until(lambda: done)

    def _decide(self) -> bool:
        for key in [key for key in self._held if self._ledger.entries[key].decided]:
            self._undo(self._held.pop(key))
        for branch in [each for each in self._undoing if not self._ledger.is_unwinding(each)]:
            self._undoing.remove(branch)
            self._fail_unless_undone(branch)
        while self._new and not self._undoing and self._has_room():
            self._consider(self._new.popleft())
        waiting, self._to_run, unwanted = self._to_run, [], list(filter(_is_over, self._new))
        self._new = deque(turn for turn in self._new if not _is_over(turn))
        for turn in unwanted + waiting:
            if _is_over(turn) or not (self._new or self._undoing or self._unclaimed(turn)):
                turn.go(None)
            else:
                self._to_run.append(turn)
        is_due = self._to_run and not (self._new or self._undoing)
        if is_due and self._undo_unclaimed not in self._scheduler.urgent:
            self._scheduler.urgent.append(self._undo_unclaimed)  # That is when the code is quiet.
        return False

    def _has_room(self) -> bool:
        if (task := workflow.info().get_current_history_length()) != self._task:
            self._task, self._claims = task, 0
        if self._claims == _CLAIMS_A_TASK:
            self._scheduler.at(workflow.time() + 0.001, lambda: None)
        self._claims += 1
        return self._claims <= _CLAIMS_A_TASK

    # Undoing what is not claimed.

    def _unclaimed(self, turn: Turn) -> list[Entry]:
        held = (self._held.get(above.key) for above in self._ledger.ancestors(turn.entry))
        branches = (rules.branch_of(self._ledger), *held)
        return [branch for branch in branches if branch is not None and branch.reason is None]

    def _undo_unclaimed(self) -> int:
        for turn in self._to_run if not self._new else ():
            for branch in self._unclaimed(turn):
                self._undo(branch)
        return 0

    def _undo(self, branch: Entry) -> None:
        if branch.reason is None:
            self._scheduler.abandon(branch, _UNCLAIMED)
            self._undoing.append(branch)

    def _fail_unless_undone(self, branch: Entry) -> None:
        """A later try at the undo could overwrite the new work."""
        for entry in only(ActionEntry, self._ledger.subtree(branch)):
            if entry.undo is not None and entry_status.is_unclean(entry):
                self.run.fail(f"it cannot go on, for {self._ledger.path(entry)} was not undone")

    # Claims.

    def _consider(self, turn: Turn) -> None:
        new = turn.entry
        if _is_over(turn):
            turn.go(None)
            return
        there = self._by_path.get(rules.path(self._ledger, new), ())
        alike = [old for old in there if rules.is_same_work(old, new)]
        mark = None
        if alike or self._irreversible:
            mark = rules.fingerprint(new, values_of(turn.arguments()))
        same = [old for old in alike if mark is not None and old.fingerprint == mark]
        repeated = [
            old
            for old in self._irreversible
            if isinstance(new, ActionEntry)
            and rules.may_repeat(old, new, mark)
            and not rules.is_spoken_for(self._ledger, old)
        ]
        exact = same + [old for old in repeated if old.fingerprint == mark or _same_call(old, new)]
        if workflow.unsafe.is_replaying():  # The journal says which it was.
            exact = [old for old in (*same, *alike, *repeated) if old.origin == new.origin]
        for old in exact:
            if (result := self._result_of(old, turn)) is not None:
                self._reuse(new, old)
                turn.go(result)
                return
        if repeated:
            why = (
                "it is irreversible, and may have been done before the resume, with no result kept"
            )
            self._ledger.move(new, "unsent", error=why)
            turn.go(None)
        elif new.kind == "question":
            turn.go(None)
        else:
            self._prepare(new, alike, same)
            self._to_run.append(turn)

    def _result_of(self, old: Entry, turn: Turn) -> RawValue | None:
        if not rules.may_be_reused(self._ledger, old):
            return None
        if old.kind in ("agent", "question"):
            return payloads.pack(old.result)
        if (recorded := self._results.get(old.origin or "")) is None:
            return None
        result = RawValue(Payload.FromString(base64.b64decode(recorded)))
        try:
            payloads.unpack(result, turn.result_type)
        except Exception:
            return None  # Today's code takes another type.
        return result

    def _reuse(self, new: Entry, old: Entry) -> None:
        if (own := self._ledger.entries.get(old.key)) is None or own.claimed:
            rules.reuse(self._ledger, new, old)  # It is irreversible, and in other hands.
            return
        rules.reuse(self._ledger, new, own)
        self._copy_output(own, new)
        self._copy(self._ledger.subtree(own)[1:], new, reused=True)
        rules.claim(self._ledger, [own])

    def _prepare(self, new: Entry, alike: list[Entry], same: list[Entry]) -> None:
        """Give work that must run what its forerunner had done."""
        ledger = self._ledger
        guarded = bool(self._irreversible)
        if isinstance(new, TaskEntry):
            for old in filter(rules.is_cut_short, only(TaskEntry, same)[:1]):
                rules.give_context(ledger, new, old)
        elif isinstance(new, RunEntry) and alike:
            rules.hand_down(ledger, new, only(RunEntry, alike)[0])
        elif isinstance(new, RunEntry) and guarded:
            ledger.change(new, inherits="")
        elif isinstance(new, StepEntry) and new.attempt is None:
            if rules.has_occasion(new):  # The others of its name are other calls.
                alike = same[-1:] or [old for old in alike if old.name == new.name]
            calls = [e for old in alike[:1] for e in ledger.subtree(old)[1:] if not e.claimed]
            if calls:
                scope = next(above for above in ledger.ancestors(new) if above.is_scope)
                held = self.run.scopes.register(Entry, scope, None, _HELD, **rules.holder())
                self._held[new.key] = held
                self._index(self._copy(calls, held, reused=False))
                rules.claim(ledger, [old for old in alike[:1] if old.phase != "completed"])
            ledger.change(new, asks_first=bool(calls or guarded))

    def _copy(self, entries: list[Entry], top: Entry, reused: bool) -> list[Entry]:
        """Claim these, and enter copies below `top`. A call takes the next name in its scope."""
        copies: dict[str | None, Entry] = {}
        for old in [each for each in entries if not each.claimed]:
            parent, fields = copies.get(old.parent, top), rules.fields_of(old)
            name, fields["reused"] = fields.pop("name"), reused and old.origin != rules.BRANCH
            name = name if top.is_scope else old.target or "approval"
            new = self.run.scopes.register(type(old), parent, None, name, **fields)
            self._ledger.change(new, owner=old.owner, order=old.order)
            self._copy_output(old, copies.setdefault(old.key, new))
        rules.claim(self._ledger, entries)
        return list(copies.values())

    def _copy_output(self, old: Entry, new: Entry) -> None:
        for chunk in self._ledger.transcript(old).chunks():
            self._ledger.publish(new, chunk)


def _same_call(old: ActionEntry, new: Entry) -> bool:
    """Of an `@effect` function, which may have moved into a step or out of one."""
    return isinstance(new, ActionEntry) and old.digest is not None and old.digest == new.digest


def _is_over(turn: Turn) -> bool:
    return turn.entry.reason is not None or turn.entry.phase in ENDED
