"""One chaos run: callers and faults side by side, then calm, then the evidence."""

import asyncio
import contextlib
import json
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import httpx

from dev.chaos import checker, plans
from dev.chaos.callers import Caller
from dev.chaos.faults import Faults
from dev.chaos.fleet import Fleet
from dev.chaos.world import World

_AT_ONCE = 16
_FAULTS_AT_ONCE = 2
_MENDING = 180
"""Seconds of calm that the follow-ups get."""


@dataclass
class Findings:
    tally: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    violations: list[str] = field(default_factory=list)


async def conduct(
    folder: Path,
    *,
    seed: int,
    runs: int,
    faults: int,
    workers: int = 2,
    minutes: float = math.inf,
    without: list[str] | None = None,
    say: Callable[[str], object] = lambda line: None,
) -> Findings:
    findings, until = Findings(), time.monotonic() + 60 * minutes
    async with (
        World(Random(seed), findings.tally) as world,
        Fleet(folder, world, workers, without or []) as fleet,
        httpx.AsyncClient(timeout=60, trust_env=False) as http,
    ):
        callers = [Caller(plans.draw(seed, n), fleet, world, http) for n in range(runs)]
        dealer = Faults(fleet, world, seed, findings.faults)
        callers = await _storm(callers, dealer, faults, until, findings, say)
        findings.tally["runs"] = len(callers)
        say("calm: waiting for the follow-ups")
        await _mend(callers, world)
        exits = dealer.exits + sum(process.exited for process in (*fleet.workers, fleet.gateway))
        evidence = {"runs": [caller.record for caller in callers], **world.logs()}
    (path := folder / "evidence.json").write_text(json.dumps(evidence))
    findings.violations = checker.violations(json.loads(path.read_text()))
    findings.violations += ["a worker or the gateway exited by itself"] * exits
    for readings in filter(None, (caller.record["readings"] for caller in callers)):
        first, last = readings[0]["outcome"], readings[-1]["outcome"]
        end = "clean" if first["clean"] else "clean later" if last["clean"] else "left for a person"
        findings.outcomes.update([first["state"], end])
    return findings


async def _storm(
    callers: list[Caller],
    dealer: Faults,
    faults: int,
    until: float,
    findings: Findings,
    say: Callable[[str], object],
) -> list[Caller]:
    """Gives the callers that there was time for.

    The faults are spread over the runs, not over time, so a slow machine gets as many.
    """
    room, turns = asyncio.Semaphore(_AT_ONCE), asyncio.Semaphore(_FAULTS_AT_ONCE)
    dealt = 0
    async with asyncio.TaskGroup() as tasks:
        for number, caller in enumerate(callers, 1):
            await room.acquire()
            tasks.create_task(caller.attend(findings.tally)).add_done_callback(
                lambda _: room.release()
            )
            await asyncio.sleep(0.05)
            while dealt < number * faults // len(callers):
                await turns.acquire()
                tasks.create_task(dealer.inject(dealt)).add_done_callback(lambda _: turns.release())
                dealt += 1
            if number % 100 == 0:
                say(f"{number} runs started, {dealt} faults")
            if time.monotonic() > until:
                say(f"out of time after {number} runs")
                break
    return callers[:number]


async def _mend(callers: list[Caller], world: World) -> None:
    world.calm()
    forgotten = set(world.logs()["forgotten"])
    room = asyncio.Semaphore(8)

    async def see_through(caller: Caller) -> None:
        readings, retry = caller.record["readings"], False
        while True:
            async with room:
                await caller.look_again(retry)
            ends = list(checker.loose_ends(readings[-1]["outcome"], forgotten))
            if not ends:
                return
            # Retrying a failed undo is an operator's job. It also asks lost children again.
            retry = any("undo-failed" in end or "unconfirmed" in end for end in ends)
            world.finish_work()
            await asyncio.sleep(2)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_MENDING), asyncio.TaskGroup() as tasks:
            for caller in callers:
                if caller.record["readings"]:
                    tasks.create_task(see_through(caller))
