"""The demos' bank, with times on each entry and a mishap for about one request in twelve.

It refuses the first void of a `balky-hold`, which is then left to the follow-up. It also has a
board, which keeps no tombstones: a post stands until a later retraction.

    PUT /posts/KEY
    PUT /posts/KEY/retract
"""

import asyncio
import time
from collections import Counter
from contextvars import ContextVar
from random import Random
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from dev.chaos.program.steps import ATTEMPT
from dev.demos.bank import Bank, Fault

_BOARD = ("post", "retract")
_arrived: ContextVar[float] = ContextVar("arrived")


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
        # No program could know of a post that lands after its sender has gone.
        if chance < 0.08 and kind not in _BOARD:
            self._tally["bank requests that landed after their time-out"] += 1
            late = asyncio.Event()
            asyncio.get_running_loop().call_later(ATTEMPT + 3, late.set)
            return Fault(wait_before=late)
        return default


class UnreliableBank(Bank):
    def __init__(self, dice: Random, tally: Counter[str]) -> None:
        super().__init__(faults=_Mishaps(dice, tally))
        self.times: list[tuple[float, float]] = []
        """For each entry of the log, when its request arrived and when it took effect."""

    async def _serve(self, request: Request) -> Response:
        _arrived.set(time.time())
        kind, key = request.path_params.get("action"), request.path_params["key"]
        if kind == "void" and "balky-hold" in key and (kind, key) not in self.requests:
            self.requests.append((kind, key))
            return Response(status_code=503)
        return await super()._serve(request)

    def note_letter(self, key: str) -> None:
        """For an undo that another side has carried out."""
        self.log.append(("letter", key))
        self.times.append((time.time(), time.time()))

    def _apply(self, kind: str, key: str, body: dict[str, Any]) -> bool:
        if kind in _BOARD:
            self.log.append((kind, key))
        done = kind in _BOARD or super()._apply(kind, key, body)
        self.times += [(_arrived.get(), time.time())] * (len(self.log) - len(self.times))
        return done
