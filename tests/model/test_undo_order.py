"""Over random trees, undos overlap exactly where their work was independent."""

import random
from itertools import combinations

from countermand.model import limits
from countermand.model.entry import RunEntry, class_of
from countermand.model.ledger import Ledger
from countermand.model.values import Reason
from countermand.model.winddown import abandon, plan


def cancelled_tree(chance):
    ledger = Ledger(RunEntry(key="0", kind="delegation", owner="run", phase="canceled"))
    for number in range(1, chance.randint(3, 40)):
        parent = chance.choice([e for e in ledger.entries.values() if e.kind != "step"])
        kind = chance.choice(["step", "step", "step", "group", "branch"])
        entry = class_of(kind)(
            key=str(number), kind=kind, parent=parent.key, order=(number,), owner="run"
        )
        entry.phase = "completed"
        if kind == "step":
            entry.undo, entry.independent = "undo", chance.random() < 0.4
        ledger.add(entry)
    abandon(ledger, ledger.root, Reason(code="test"), 0)
    return ledger


def are_independent(ledger, one, other):
    lines = [[*reversed([*ledger.ancestors(entry)]), entry] for entry in (one, other)]
    fork = next(
        n for n, (ours, theirs) in enumerate(zip(*lines, strict=False)) if ours is not theirs
    )
    kinds = [lines[0][fork - 1].kind, lines[0][fork].kind, lines[1][fork].kind]
    return kinds == ["group", "branch", "branch"] or (one.independent and other.independent)


def test_an_undo_waits_for_just_the_later_ones_that_it_depends_on():
    most = 0
    for seed in range(300):
        ledger = cancelled_tree(chance := random.Random(seed))
        owed, running = [e for e in ledger.entries.values() if e.kind == "step"], []
        while owed:
            running += plan(ledger, 0).undo
            most = max(most, len(running))
            assert all(are_independent(ledger, *pair) for pair in combinations(running, 2))
            for entry in owed:
                later = [other for other in owed if other.order > entry.order]
                is_free = all(are_independent(ledger, entry, other) for other in later)
                assert (entry in running) == is_free or len(running) == limits.UNDOS, seed
            owed.remove(done := running.pop(chance.randrange(len(running))))
            ledger.change(done, undo_state="done")
    assert most > 5
