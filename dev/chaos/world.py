"""The other side: agents and a bank that misbehave, and keep their own logs."""

import asyncio
import contextlib
import time
from collections import Counter
from dataclasses import replace
from random import Random
from typing import Any, Self

from countermand.testing import Behaviour, SimulatedAgent
from dev.chaos.delegations import ATTEMPT, GRACE
from dev.demos.bank import Bank, Fault

AGENTS: dict[str, dict[str, Any]] = {
    "streams": {"dialect": "jsonrpc-1.0"},
    "polled": {"dialect": "http+json", "streaming": False},
    "old": {"dialect": "jsonrpc-0.3"},
}

_BRISK = Behaviour(chunks=3, pace=0.1)
_ENDLESS = Behaviour(chunks=1, pace=1, then="run")
MANNERS = {
    "brisk": _BRISK,
    "slow": replace(_BRISK, pace=0.7),
    "fails": replace(_BRISK, then="fail"),
    "rejects": replace(_BRISK, reply="rejected"),
    "busy": replace(_BRISK, reply="rate-limited"),
    "drops-reply": replace(_BRISK, reply="dropped"),
    "replies-late": replace(_BRISK, reply="late", reply_delay=GRACE + 2),
    "breaks-stream": replace(_BRISK, stream="breaks"),
    "lies-in-stream": replace(_BRISK, pace=0.4, stream="lies"),
    "completes-anyway": replace(_BRISK, pace=0.7, on_cancel="complete"),
    "endless": _ENDLESS,
    "endless-drops-reply": replace(_ENDLESS, reply="dropped"),
    "stops-slowly": replace(_ENDLESS, on_cancel="stop-slowly", stop_delay=2),
    "stops-too-slowly": replace(_ENDLESS, on_cancel="stop-slowly", stop_delay=GRACE + 2),
    "stops-silently": replace(_ENDLESS, on_cancel="stop-silently"),
    "stops-with-error": replace(_ENDLESS, on_cancel="stop-with-error"),
    "needs-asking-twice": replace(_ENDLESS, on_cancel="stop-when-asked-again"),
    "keeps-working": replace(_ENDLESS, on_cancel="keep-working"),
}
_LONGEST_DEFIANCE = 3 * GRACE


class _Mishaps(dict[str, Fault]):
    """The bank looks its fault up for each request, and here gets a fresh draw."""

    def __init__(self, dice: Random, tally: Counter[str]) -> None:
        self.calm = False
        self._dice = dice
        self._tally = tally

    def get(self, kind: str, default: Any = None) -> Any:
        chance = 1 if self.calm else self._dice.random()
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


class World:
    def __init__(self, dice: Random, tally: Counter[str]) -> None:
        self._mishaps = _Mishaps(dice, tally)
        self.bank = Bank(faults=self._mishaps)
        self.agents = {name: SimulatedAgent(self._manner, **how) for name, how in AGENTS.items()}
        self._forgotten: list[str] = []
        self._tally = tally
        self._reached: Counter[str] = Counter()
        self._counted = 0
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        await self._stack.enter_async_context(self.bank)
        for agent in self.agents.values():
            await self._stack.enter_async_context(agent)
        self._stack.callback(asyncio.create_task(self._tire()).cancel)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def reached(self, run: str) -> int:
        """How many requests of a run have come to the bank or started a task."""
        requests = self.bank.requests
        self._reached.update(key.partition(":")[0] for _, key in requests[self._counted :])
        self._counted = len(requests)
        return self._reached[run]

    def _manner(self, message: str) -> Behaviour:
        label, name = message.split()
        # A run gets no further than a task that never ends, so nothing more is worth waiting for.
        self._reached[label.partition("/")[0]] += 100 if MANNERS[name].then == "run" else 1
        self._tally["agent replies dropped"] += MANNERS[name].reply == "dropped"
        return MANNERS[name]

    async def _tire(self) -> None:
        """An agent that defies a cancel finishes in the end, which is for the follow-up to see."""
        while True:
            await asyncio.sleep(1)
            for task in (task for agent in self.agents.values() for task in agent.working):
                if task.cancels and time.monotonic() - task.started_at > _LONGEST_DEFIANCE:
                    task.release()

    def forget(self, agent: SimulatedAgent) -> None:
        """As a restart does to an agent that keeps its tasks in memory."""
        for task in agent.tasks:
            task.abandon()
        self._forgotten += agent.by_id
        agent.by_id.clear()

    def calm(self) -> None:
        self._mishaps.calm = True

    def finish_work(self) -> None:
        for agent in self.agents.values():
            agent.release()

    def mark(self) -> dict[str, int]:
        """How long each log is now."""
        return {"bank": len(self.bank.log)} | {n: len(a.log) for n, a in self.agents.items()}

    def logs(self) -> dict[str, Any]:
        return {
            "bank": self.bank.log,
            "agents": {
                name: [
                    (at, entry.kind, entry.task_id, entry.message.split()[0], entry.detail)
                    for at, entry in enumerate(agent.log)
                    if entry.kind in ("started", "chunk", "cancel", "completed", "stopped")
                ]
                for name, agent in self.agents.items()
            },
            "forgotten": self._forgotten,
        }
