"""All the other sides together: how to reach them, and what they did."""

import asyncio
import contextlib
import sys
import time
from collections import Counter
from dataclasses import asdict, replace
from random import Random
from typing import Any, Self

from countermand.testing import Behaviour, SimulatedAgent
from dev.chaos.program import adapter
from dev.chaos.program.delegations import GRACE
from dev.chaos.world import coder, tools
from dev.chaos.world.bank import UnreliableBank
from dev.chaos.world.http_tools import HttpTools
from dev.chaos.world.jobs import JobService
from dev.chaos.world.manners import BEHAVIOURS, SIMULATED
from dev.chaos.world.model import Model
from dev.chaos.world.work import Work, WorkLog

_LONGEST_DEFIANCE = 3 * GRACE


class World:
    def __init__(self, dice: Random, tally: Counter[str]) -> None:
        self._work: list[Work] = []
        self.bank = UnreliableBank(dice, tally)
        self.agents = {name: SimulatedAgent(self._manner, **how) for name, how in SIMULATED.items()}
        self.jobs = JobService(self._work)
        self.http_tools = HttpTools(self._work, self.bank.note_letter)
        self.model = Model(self._work)
        self.work_log = WorkLog(self._work)
        self.forgotten: list[str] = []
        """The ids of the tasks that were lost in a restart."""
        self._tally = tally
        self._reached: Counter[str] = Counter()
        self._counted = 0, 0
        self._seen: set[str] = set()
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        sides: list[Any] = [self.bank, self.jobs, self.model, self.work_log, *self.agents.values()]
        for side in (*sides, self.http_tools):
            await self._stack.enter_async_context(side)
        self._stack.callback(asyncio.create_task(self._tire()).cancel)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def settings(self) -> dict[str, dict[str, Any]]:
        """The `agents` of the config."""
        simulated: dict[str, dict[str, Any]] = {
            name: {"a2a": a.url, "look_up_for": 3} for name, a in self.agents.items()
        }
        for name in ("streams", "polled"):
            simulated[name]["lost_task"] = "ended"
        env = {"WORK_LOG_PORT": str(self.work_log.port)}
        over_http: dict[str, Any] = {
            "undo_after_error": ["work"],
            "credentials": f"{adapter.__name__}:worker",
            "cancel_timeout": 2,
        }
        return simulated | {
            "old-era": over_http | {"mcp": f"{self.http_tools.url}/old", "version": "2025-11-25"},
            "new-era": over_http | {"mcp": f"{self.http_tools.url}/new"},
            "resends": simulated["streams"] | {"lost_send": "resend"},
            "jobs": {
                "jobs": {"url": self.jobs.url},
                "credentials": f"{adapter.__name__}:token",
                "look_up_for": 3,
            },
            "forks": {
                "a2a": self.jobs.url,
                "endpoint": f"{self.jobs.url}/a2a",
                "dialect": "jsonrpc-1.0",
                "stream": False,
            },
            "coder": {"acp": [sys.executable, coder.__file__, "work"], "env": env},
            "tools": {
                "mcp": [sys.executable, "-IS", tools.__file__],
                "stateless": True,
                "undo_after_error": ["work"],  # Its undo goes by the call's key.
                "env": env,
                "version": "2025-11-25",
            },
        }

    def reached(self, run: str) -> int:
        """How many requests of a run have come to any side."""
        requests, work = self.bank.requests, self._work
        labels = [key for _, key in requests[self._counted[0] :]]
        labels += [each.label for each in work[self._counted[1] :]]
        self._reached.update(label.partition(":")[0] for label in labels)
        self._counted = len(requests), len(work)
        return self._reached[run]

    def _manner(self, message: str) -> Behaviour:
        mark, name = message.split()
        label = mark.partition("~")[0]
        behaviour, is_repeat = BEHAVIOURS[name], label in self._seen
        self._seen.add(label)
        self._reached[label.partition(":")[0]] += 1
        if is_repeat and behaviour.listed_after:
            return BEHAVIOURS["brisk"]
        self._tally["agent replies dropped"] += behaviour.reply == "dropped"
        # The store keeps equal values once.
        return replace(behaviour, artifact=label) if behaviour.chunk_size else behaviour

    async def _tire(self) -> None:
        """An agent that defies a cancel finishes in the end, which is for the follow-up to see."""
        while True:
            await asyncio.sleep(1)
            for task in (task for agent in self.agents.values() for task in agent.working):
                if task.cancels and time.monotonic() - task.started_at > _LONGEST_DEFIANCE:
                    task.release()
            for job in self.jobs.jobs.values():
                if job.cancelled and time.time() - job.work.began > _LONGEST_DEFIANCE:
                    job.end("completed")
            for call in self.http_tools.calls:
                if call.cancelled and time.time() - call.work.began > _LONGEST_DEFIANCE:
                    call.end(completed=True)

    def forget(self, agent: SimulatedAgent) -> None:
        """As a restart does to an agent that keeps its tasks in memory."""
        for task in agent.tasks:
            task.abandon()
        self.forgotten += agent.by_id
        agent.by_id.clear()

    @property
    def has_threads(self) -> bool:
        return any(work.pid and work.goes_on and not work.is_over_http for work in self._work)

    def calm(self) -> None:
        self.bank.faults = {}

    def finish_work(self) -> None:
        for agent in self.agents.values():
            for task in agent.working:
                task.stop("completed")
        for job in self.jobs.jobs.values():
            job.end("completed")
        for call in self.http_tools.calls:
            call.end(completed=True)

    def logs(self) -> dict[str, Any]:
        tasks: dict[str | None, Work] = {}
        for entry in (entry for agent in self.agents.values() for entry in agent.log):
            if entry.kind == "started":
                tasks[entry.task_id] = Work(entry.message.split()[0], entry.task_id, entry.time)
            elif entry.kind == "chunk":
                tasks[entry.task_id].text += entry.detail[:100]
            elif entry.kind == "get":
                tasks[entry.task_id].read_back = bool(tasks[entry.task_id].text)
            elif entry.kind == "cancel" and entry.task_id in tasks:
                tasks[entry.task_id].was_told = True
            elif entry.kind == "completed":
                tasks[entry.task_id].completed = True
            elif entry.kind == "stopped":
                tasks[entry.task_id].ended = entry.time
        return {
            "work": [asdict(work) for work in (*tasks.values(), *self._work)],
            "bank": [
                (*at, *entry) for at, entry in zip(self.bank.times, self.bank.log, strict=True)
            ],
            "forgotten": self.forgotten,
            "mcp_outages": self.http_tools.outages,
        }
