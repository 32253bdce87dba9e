"""The promises hold of the model, over random trees and orders of events."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from countermand.model import entry_status, winddown
from countermand.model.outcome import walk
from tests.model.cases import cases
from tests.model.simulation import Simulation

tapes = st.binary(min_size=200, max_size=200)


def sample(count):
    generator = random.Random(0)
    return (generator.randbytes(200) for _ in range(count))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "share", [0, *(pytest.param(n, marks=pytest.mark.rare) for n in (1, 2, 3))]
)
@cases(2500)
@given(tapes)
def test_every_promise_holds_at_every_turn(share, tape):
    # Each share gets the same tapes, and reads them from another place.
    run = Simulation(tape[share:] + tape[:share]).play()
    assert run.outcomes[-1].clean


def test_the_cases_reach_every_kind_of_ending():
    seen = Counter()
    for tape in sample(400):
        for outcome in Simulation(tape).play().outcomes:
            seen.update([outcome.state, outcome.clean, outcome.committed and "committed"])
            seen.update(item.effect for _, item in walk(outcome))
            seen.update(getattr(item, "stop", None) for _, item in walk(outcome))
    wanted = """completed canceled failed committed none kept undone irreversible resolved
        undo-failed undo-held unknown not-started confirmed finished detached unconfirmed"""
    assert [word for word in (True, False, *wanted.split()) if not seen[word]] == []


def _tells_one_at_a_time(plan):
    def sabotaged(ledger, now):
        result = plan(ledger, now)
        del result.tell[1:]
        return result

    return sabotaged


@pytest.mark.parametrize(
    ("module", "name", "sabotage", "complaint"),
    [
        (winddown, "plan", _tells_one_at_a_time, "has not been told"),
        (winddown, "plan", lambda plan: lambda ledger, now: plan(ledger, now + 99), "before"),
        (winddown, "owes_undo", lambda owes: lambda e: owes(e) and e.order < (3,), "later"),
        (entry_status, "is_unclean", lambda real: lambda e: real(e) and not e.live, "clean, but"),
        (winddown, "can_be_adopted", lambda real: lambda e: real(e) and e.adopt, "not undone"),
    ],
)
def test_the_checks_catch_a_broken_model(monkeypatch, module, name, sabotage, complaint):
    monkeypatch.setattr(module, name, sabotage(getattr(module, name)))
    for tape in sample(400):
        try:
            Simulation(tape).play()
        except AssertionError as error:
            if complaint in str(error):
                return
    pytest.fail("no check noticed")
