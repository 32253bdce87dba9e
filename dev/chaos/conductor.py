"""One piece of a chaos run: callers and faults side by side, then calm, then the evidence."""

import asyncio
import contextlib
import itertools
import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import httpx
from pydantic import BaseModel

from dev.chaos import checker, plans
from dev.chaos.bugs import BUGS
from dev.chaos.callers import Caller
from dev.chaos.checker import leftovers
from dev.chaos.checker.evidence import runs_in
from dev.chaos.faults import Faults
from dev.chaos.fleet import Fleet
from dev.chaos.program.node import Kind
from dev.chaos.world.world import World

AT_ONCE = 50
_SLOW = 90
"""Seconds after which a run no longer counts among those."""
_PATIENCE = 180
"""A run that is open this long after the last fault counts as never having settled."""
_FAULTS_AT_ONCE = 3
_LATE = 4
"""Seconds for what a clean run may have left on its way to arrive."""
_MENDING = 120
"""Seconds of calm that the follow-ups get."""
_STORE_WAIT = 180
"""Seconds more if files were lost. Each worker waits for them, and is asked once a minute."""


@dataclass(frozen=True)
class Piece:
    seed: int
    runs: int
    faults: int
    workers: int = 2
    upgrade: bool = False
    """The first tenth of the runs begins under the released version."""
    bug: str | None = None
    resets: float = plans.RESETS
    has_folder: bool = False
    frameworks: tuple[Kind, ...] = ()
    agents: float = 1
    """How many times their usual weight the agents have."""
    sequels: float = plans.SEQUELS
    http_calls: float = plans.HTTP_CALLS
    at_once: int = AT_ONCE

    @property
    def old_runs(self) -> int:
        return self.runs // 10 if self.upgrade else 0

    def _sequels_at(self, number: int) -> float:
        if self.bug:
            return BUGS[self.bug].needs_a_sequel
        # Those of the last runs would meet no fault, and keep the piece waiting.
        return self.sequels * (number < self.runs - min(self.runs // 4, self.at_once))

    def scripts(self) -> list[plans.Script]:
        how = self.resets, self.frameworks, self.agents
        http_calls = 0 if self.bug else self.http_calls
        drawn = (
            plans.draw(self.seed, n, n < self.old_runs, *how, self._sequels_at(n), http_calls)
            for n in itertools.count()
        )
        fit = filter(BUGS[self.bug].shows_in, drawn) if self.bug else drawn
        return list(itertools.islice(fit, self.runs))


class Findings(BaseModel):
    tally: Counter[str] = Counter()
    faults: Counter[str] = Counter()
    endings: Counter[str] = Counter()
    violations: list[str] = []

    def add(self, other: "Findings") -> None:
        self.tally += other.tally
        self.faults += other.faults
        self.endings += other.endings
        self.violations += other.violations

    def summary(self) -> str:
        return "\n".join(
            line
            for counts in (self.faults, self.tally, self.endings)
            for line in ("", *(f"{count:6}  {name}" for name, count in sorted(counts.items())))
        )


async def conduct(
    piece: Piece, folder: Path, findings: Findings, say: Callable[[str], object] = lambda _: None
) -> None:
    """Add what one piece shows to the findings."""
    async with (
        World(Random(piece.seed), findings.tally) as world,
        Fleet(
            folder,
            world,
            piece.workers,
            piece.bug,
            piece.old_runs > 0,
            piece.has_folder,
            piece.frameworks,
        ) as fleet,
        httpx.AsyncClient(timeout=60, trust_env=False) as http,
    ):
        callers = [Caller(script, fleet, world, http) for script in piece.scripts()]
        await _storm(piece, fleet, callers, findings, say)
        say("calm: waiting for the follow-ups")
        has_lost = any(caller.record["lost_files"] for caller in callers)
        await _mend(callers, fleet, 0 if piece.bug else _MENDING + _STORE_WAIT * has_lost)
        evidence = json.dumps(_evidence(callers, fleet))
    (folder / "evidence.json").write_text(evidence)
    violations = checker.violations(json.loads(evidence))
    violations += [exit for process in (*fleet.workers, fleet.gateway) for exit in process.exits]
    findings.violations += [f"seed {piece.seed}, {violation}" for violation in violations]
    findings.endings += checker.endings(json.loads(evidence))
    findings.tally["runs"] += len(callers)
    findings.tally.update("runs whose files were lost" for c in callers if c.record["lost_files"])


def _evidence(callers: Sequence[Caller], fleet: Fleet) -> dict[str, Any]:
    return {
        "runs": [caller.record for caller in callers],
        "time": time.time(),
        "absences": [absence for worker in fleet.workers for absence in worker.absences],
        **fleet.world.logs(),
    }


async def _storm(
    piece: Piece,
    fleet: Fleet,
    callers: Sequence[Caller],
    findings: Findings,
    say: Callable[[str], object],
) -> None:
    """The faults are spread over the runs, not over time, so a slow machine gets as many."""
    dealer = Faults(fleet, callers, piece.seed, findings.faults)
    room, turns = asyncio.Semaphore(piece.at_once), asyncio.Semaphore(_FAULTS_AT_ONCE)
    dealt, attending = 0, []

    async def make_room(run: asyncio.Task[None]) -> None:
        await asyncio.wait([run], timeout=_SLOW)
        room.release()

    async with asyncio.TaskGroup() as tasks:
        async with asyncio.TaskGroup() as faults:
            for number, caller in enumerate(callers, 1):
                await room.acquire()
                attending.append(tasks.create_task(caller.attend(findings.tally)))
                tasks.create_task(make_room(attending[-1]))
                await asyncio.sleep(0.05)
                if number == piece.old_runs:
                    await dealer.upgrade()
                while dealt < number * piece.faults // len(callers):
                    await turns.acquire()
                    fault = faults.create_task(dealer.inject(dealt))
                    fault.add_done_callback(lambda _: turns.release())
                    dealt += 1
                if number % 250 == 0:
                    say(f"{number} runs started, {dealt} faults")
        for unsettled in (await asyncio.wait(attending, timeout=_PATIENCE))[1]:
            unsettled.cancel()


async def _mend(callers: Sequence[Caller], fleet: Fleet, seconds: float) -> None:
    world, room = fleet.world, asyncio.Semaphore(8)
    world.calm()
    while world.has_threads:
        await asyncio.sleep(0.5)
    lost = {run.name: run.lost for run in runs_in(_evidence(callers, fleet))}

    async def see_through(caller: Caller) -> None:
        readings, look = caller.readings, caller.look_again
        while not readings[-1]["outcome"]["clean"]:
            async with room:
                await look()
            ends = list(
                leftovers.unfinished(
                    readings[-1]["outcome"], lost[caller.record["name"]], caller.record["is_old"]
                )
            )
            if not ends:
                return
            # A retry asks lost children again sooner. A failed undo must need none.
            is_waiting = any("unconfirmed" in end for end in ends)
            look = caller.retry if is_waiting or caller.is_superseded else caller.look_again
            world.finish_work()
            await asyncio.sleep(2)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
            for caller in callers:
                if caller.readings:
                    tasks.create_task(see_through(caller))
    await asyncio.sleep(_LATE)
    for caller in callers:
        await caller.read_children()
