"""A chain of simulated runs: each keeps work at its cancel, may be undone later, and is resumed.

A resumed run starts what the one before it did, now and then with another argument or in another
place, and then goes on at random. It claims by the real rules. A child delegation that cannot be
reused whole starts afresh here, and does not take over its forerunner's work.
"""

from collections import defaultdict
from functools import partial

from countermand.addons.resume import rules
from countermand.model import decisions, entry_status
from countermand.model.entry import ActionEntry, RunEntry, entry_of, only
from countermand.model.errors import UsageError
from countermand.model.ledger import Ledger
from countermand.model.messages import Order
from countermand.model.values import Decision, Reason
from tests.model import promises
from tests.model.cases import Tape
from tests.model.simulation import GRACE, Simulation


class Chain:
    def __init__(self, content):
        self.tape = Tape(content)
        self.runs = []
        self.irreversible = defaultdict(list)
        """By target and argument."""
        self.with_an_undo = {}
        """By key, but for what has been detached or resolved by hand."""

    def undoable(self):
        return self.with_an_undo.values()

    def play(self):
        for _ in range(3):
            self.runs.append(run := Link(self, *self.runs[-1:]))
            run.play()
            if self.tape.once_in(2):
                run.undo_later()
            if not run.may("resume"):
                break
            run.reader.ledger.change(run.reader.ledger.root, resumed_by="the next")
            assert not run.may("undo"), "a run that has been resumed is a second owner"
        return self


class Link(Simulation):
    def __init__(self, chain, before=None):
        super().__init__(b"")
        self.chain, self.tape, self._number = chain, chain.tape, len(chain.runs)
        self.program = []
        """What it has started: the path of the scope, the kind and the fields."""
        self._to_repeat = list(before.program) if before else []
        self.spoilt = set(before.spoilt if before else ())
        """The origins of work whose result is not passed on, for some of it has been undone."""
        if before:
            self._take_over(before)

    def _take_over(self, before):
        old = Ledger.restore(before.reader.ledger.snapshot().model_copy(deep=True))
        inheritance = rules.bequeath(old, old.root)
        facts = [before.facts.get(entry.key) for entry in inheritance.entries]
        self.spoilt |= {
            e.origin for e in inheritance.entries if not rules.is_whole(old, old.entries[e.key])
        }
        self.ledger.change(self.root, resumed_from="the last")
        rules.take_over(self.ledger, inheritance)
        self.facts = {e.key: f for e, f in zip(inheritance.entries, facts, strict=True) if f}

    def _record(self, ledger):
        super()._record(ledger)
        for entry in ledger.entries.values():
            if entry.detached or entry.resolved is not None:
                for each in only(ActionEntry, ledger.subtree(entry)):
                    self.chain.with_an_undo.pop(each.step_key, None)
                self.chain.with_an_undo.pop(f"{entry.key}.step", None)
        if self.outcomes[-1].clean:
            promises.each_effect_has_one_owner(self.chain, ledger)

    # Keep, and undo later.

    def _some_work(self, ledger):
        work = [e for e in ledger.subtree(ledger.root)[1:] if e.phase not in ("queued", "unsent")]
        chosen = [self.tape.one(*work) for _ in range(self.tape.one(0, 0, 1, 2) * bool(work))]
        below = {e.key for top in chosen or [ledger.root] for e in ledger.subtree(top)}
        return [ledger.path(entry) for entry in chosen], below

    def _abandon(self, entry, code):
        if entry is not self.root or self.tape.once_in(4):
            return super()._abandon(entry, code)
        paths, keys = self._some_work(self.ledger)
        self.kept = {key for key in keys if self.ledger.entries[key].reason is None}
        # A child delegation's own work goes with it, though it has yet to reach the ledger.
        self.kept |= {f"{key}.step" for key in self.kept} - self.ledger.entries.keys()
        reason, stop_by = Reason(code=code), self.now + GRACE
        return decisions.stop(self.ledger, entry, reason, stop_by, paths or True, self.now)

    def may(self, verb, names=()):
        try:
            decisions.check(self.reader.ledger, Order(decision=Decision(verb=verb, names=names)))
        except UsageError:
            return False
        return True

    def undo_later(self):
        paths, keys = self._some_work(ledger := self.reader.ledger)
        if not self.may("undo", paths):
            return
        actions = only(ActionEntry, ledger.entries.values())
        stands = {e.key for e in actions if entry_status.effect(e) == "kept" and e.undo}
        foreseen = {ledger.find(path).key for path in decisions.foresee_undo(ledger, paths).undo}
        self.kept, self.reasons = stands - keys, {}
        self._follow_up(partial(self._obey, Order(decision=Decision(verb="undo", names=paths))))
        undone = {key for key in stands if self.facts[key].undos}
        by_hand = {key for key in foreseen if self.ledger.entries[key].resolved is not None}
        assert undone | by_hand == foreseen, f"it undid {undone}, where its forecast had {foreseen}"

    def _obey(self, order):
        for _ in range(self.tape.one(1, 2)):
            decisions.undo(self.ledger, order, self.now)

    # Resume.

    def _start(self):
        if not self._to_repeat:
            return super()._start()
        path, kind, fields = self._to_repeat.pop(0)
        if kind in ("step", "agent") and self.tape.once_in(8):
            fields = fields | {"fingerprint": f"changed by {self._number}"}
        elif fields.get("irreversible") and self.tape.once_in(3):
            path, fields = "", fields | {"name": f"{fields['name']}-moved"}
        scope = self.ledger.find(path) if path else self.root
        if scope is not None and scope.reason is None and scope.live:
            self._add(scope, kind, fields)
        return None

    def _add(self, scope, kind, fields):
        key = f"{kind}{len(self.ledger.entries)}" + "'" * self._number
        fields = {"name": key, "target": key, "fingerprint": "first"} | fields
        self.program.append((self.ledger.path(scope), kind, fields))
        super()._add(scope, kind, fields | {"key": key})

    def _launch(self, entry):
        if entry.kind != "branch" and (self._claims(entry) or not self._has_undone_the_rest()):
            return
        is_irreversible = getattr(entry, "is_irreversible", False)
        if is_irreversible:
            promises.nothing_irreversible_is_repeated(self.chain, entry)
        super()._launch(entry)
        if is_irreversible:
            self.chain.irreversible[entry.target, entry.fingerprint].append(self.facts[entry.key])
        elif entry.kind == "delegation" or getattr(entry, "undo", None):
            fact = self.facts[entry.key + ".step" * (entry.kind == "delegation")]
            self.chain.with_an_undo[fact.key] = fact

    def _claims(self, new):
        ledger, mark = self.ledger, new.fingerprint
        inherited = [e for e in ledger.entries.values() if e.is_inherited and not e.claimed]
        same = [
            old
            for old in inherited
            if rules.path(ledger, old) == rules.path(ledger, new) and rules.is_same_work(old, new)
        ]
        final = rules.irreversible(inherited) if isinstance(new, ActionEntry) else ()
        repeated = [ledger.entries[old.key] for old in final if rules.may_repeat(old, new, mark)]
        for old in same + repeated:
            has_result = old.fingerprint == mark and old.origin not in self.spoilt
            if has_result and rules.may_be_reused(ledger, old):
                self._reuse(new, old)
                return True
        return bool(repeated) and ledger.move(new, "unsent", error="it is irreversible")

    def _reuse(self, new, old):
        ledger, below = self.ledger, self.ledger.subtree(old)[1:]
        fact = self.facts[old.key]
        promises.what_is_reused_stands(getattr(fact, "step", fact))
        rules.reuse(ledger, new, old)
        ledger.move(new, "completed")
        self.facts[new.key] = fact
        for each in below:
            place = {"key": f"{new.key}.step", "parent": new.key, "order": (*new.order, 1)}
            ledger.add(entry_of(rules.fields_of(each) | place | {"owner": each.owner, "reused": 1}))
            self.facts[place["key"]] = self.facts[each.key]
        rules.claim(ledger, [old, *below])
        for each in (e for e in (old, *below) if e.claimed):
            del self.facts[each.key]

    def _has_undone_the_rest(self):
        """Begins that, if nothing has yet."""
        if (branch := rules.branch_of(self.ledger)) is None:
            return True
        if self._to_repeat and not self.tape.once_in(4):
            return False  # The code has yet to go quiet.
        if branch.reason is None:
            super()._abandon(branch, "superseded")
        if self.ledger.is_unwinding(branch):
            return False
        actions = only(ActionEntry, self.ledger.subtree(branch))
        if has_failed := any(each.undo and entry_status.is_unclean(each) for each in actions):
            self._unwind("failed")
        return not has_failed

    def _conclude(self):
        if self._has_undone_the_rest():
            super()._conclude()
        if self.root.verdict == "completed":  # Each race has been decided by then.
            for child in self.ledger.owned(RunEntry):
                self.ledger.change(child, provisional=child.provisional and bool(child.reason))
