"""A run's total spend, which a budget goes by."""

import random

from countermand.model.entry import RunEntry, StepEntry
from countermand.model.ledger import Ledger
from countermand.model.values import Spend


def test_the_total_follows_every_change_to_any_of_many_steps():
    ledger, dice = Ledger(RunEntry(key="r.0", kind="delegation", owner="r")), random.Random(0)
    steps = [StepEntry(key=f"r.{n}", parent="r.0", owner="r") for n in range(1, 200)]
    for step in steps:
        ledger.add(step)
    for _ in range(1000):
        spend = dice.choice([None, Spend(tokens=dice.randrange(100))])
        ledger.change(dice.choice(steps), spend=spend)
        total = sum(step.spend.tokens for step in steps if step.spend)
        assert [ledger.spent(ledger.root, least=low).tokens or 0 for low in (0, 1)] == [total] * 2
