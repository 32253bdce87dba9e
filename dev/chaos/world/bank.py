"""The demos' bank, with a time on each entry and a mishap for about one request in twelve."""

import asyncio
import time
from collections import Counter
from random import Random
from typing import Any

from dev.chaos.program.steps import ATTEMPT
from dev.demos.bank import Bank, Fault


class _Mishaps(dict[str, Fault]):
    """The bank looks its fault up for each request, and here gets a fresh draw."""

    def __init__(self, dice: Random, tally: Counter[str]) -> None:
        self._dice = dice
        self._tally = tally

    def get(self, kind: str, default: Any = None) -> Any:
        chance = self._dice.random()
        if chance < 0.04:
            self._tally["bank replies dropped"] += 1
            return Fault(drop_reply=True)
        if chance < 0.06:
            self._tally["bank requests refused"] += 1
            return Fault(refuse=True)
        if chance < 0.08:
            self._tally["bank requests that landed after their time-out"] += 1
            late = asyncio.Event()
            asyncio.get_running_loop().call_later(ATTEMPT + 3, late.set)
            return Fault(wait_before=late)
        return default


class UnreliableBank(Bank):
    def __init__(self, dice: Random, tally: Counter[str]) -> None:
        super().__init__(faults=_Mishaps(dice, tally))
        self.times: list[float] = []
        """One for each entry of the log."""

    def _apply(self, kind: str, key: str, body: dict[str, Any]) -> bool:
        done = super()._apply(kind, key, body)
        self.times += [time.time()] * (len(self.log) - len(self.times))
        return done
