"""The promises of keep, undo and resume hold over random chains of runs."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from countermand.addons.resume import rules
from countermand.model import decisions, winddown
from countermand.model.outcome import walk
from tests.model.after_stop import Chain
from tests.model.cases import cases

_TAPE = 600


def sample(count):
    generator = random.Random(0)
    return (generator.randbytes(_TAPE) for _ in range(count))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "share", [0, *(pytest.param(n, marks=pytest.mark.rare) for n in range(1, 10))]
)
@cases(200)
@given(st.randoms(use_true_random=True))
def test_every_promise_holds_over_a_chain(share, dice):
    chain = Chain(dice.randbytes(_TAPE + share)[share:]).play()
    assert all(run.outcomes[-1].clean for run in chain.runs)


def test_the_cases_reach_every_verb_and_every_fate_of_inherited_work():
    seen = Counter()
    wanted = """keep-all keep-part undo-all undo-part resumed-completed resumed-canceled
        reused-kept reused-undone reused-irreversible unclaimed-kept unclaimed-undone"""
    for tape in sample(200):
        for outcome in (each for run in Chain(tape).play().runs for each in run.outcomes):
            seen.update(f"{d.verb}-{'part' if d.names else 'all'}" for d in outcome.decisions or ())
            seen[f"resumed-{outcome.state}"] += bool(outcome.resumed_from)
            for path, item in walk(outcome):
                seen[f"reused-{item.effect}"] += item.reused
                seen[f"unclaimed-{item.effect}"] += path.startswith(rules.BRANCH)
        if not (missing := [word for word in wanted.split() if not seen[word]]):
            break
    assert missing == []


def _forgets_a_resume(check):
    def sabotaged(ledger, order):
        ledger.root.resumed_by = None
        check(ledger, order)

    return sabotaged


@pytest.mark.parametrize(
    ("module", "name", "sabotage", "complaint"),
    [
        (winddown, "named", lambda _: lambda *_: set(), "it was to be kept"),
        (decisions, "standing", lambda real: lambda *given: real(*given)[1:], "is not undone"),
        (decisions, "check", _forgets_a_resume, "a second owner"),
        (rules, "claim", lambda _: lambda *_: None, "an owner too many"),
        (rules, "_counts", lambda real: lambda e: real(e) and e.kind != "agent", "has no owner"),
        (rules, "_OF_A_RESULT", lambda real: real - {"origin"}, "undone under the key"),
        (rules, "is_reusable", lambda _: lambda e: e.phase == "completed", "though it was undone"),
        (rules, "is_whole", lambda _: lambda *_: True, "though it was undone"),
        (rules, "may_repeat", lambda _: lambda *_: False, "repeats the irreversible"),
    ],
)
def test_the_checks_catch_a_broken_rule(monkeypatch, module, name, sabotage, complaint):
    monkeypatch.setattr(module, name, sabotage(getattr(module, name)))
    for tape in sample(400):
        try:
            Chain(tape).play()
        except AssertionError as error:
            if complaint in str(error):
                return
    pytest.fail("no check noticed")
