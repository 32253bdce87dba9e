"""The measurements. A cancel is timed by the agents' own log."""

import asyncio
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import httpx
import psutil
from temporalio.api.workflowservice.v1 import GetSystemInfoRequest

from countermand.model import names
from countermand.testing import Behaviour
from countermand.worker.tasks import watches
from dev.benchmarks.contenders import (
    DEFAULT,
    LABELS,
    OURS,
    TUNED,
    Arena,
    Contender,
    Ours,
    Started,
    enter,
)
from dev.benchmarks.rivals import Missing
from dev.benchmarks.shapes import SHAPES, Node, node, size

Figures = dict[str, Any]
WAITING = Behaviour(chunks=1, then="wait")
_WAIT = 400
"""Seconds: five whole periods of the heartbeats of a watch in its first hour."""
_chance = random.Random(1)


async def started(
    contender: Contender, tree: Node, runs: int = 1, phase: float = 0
) -> list[Started]:
    """Start the runs, and wait until all their agents work and the machine has gone quiet.

    `phase` is the further part of a heartbeat interval to wait, from 0 to 1.
    """
    agent = contender.arena.agent
    agent.log.clear()
    agent.by_id.clear()
    agent.behaviour = WAITING
    handles = [await contender.start(tree) for _ in range(runs)]
    await agent.wait_for("replied", size(tree) * runs, timeout=600)
    beat = 8 if contender.name == DEFAULT else 0.1
    await asyncio.sleep(0.8 + size(tree) * runs / 200 + phase * beat)
    return handles


async def cancelled(
    contender: Contender, handles: Sequence[Started], spared: int = 0
) -> tuple[float, float]:
    """Milliseconds until the last agent was first told, and until all runs had settled."""
    agent = contender.arena.agent

    async def cancel(handle: Started) -> None:
        await handle.cancel()
        await handle.settled()

    began = time.time()
    await asyncio.gather(*map(cancel, handles))
    settled = time.time()
    told = {entry.task_id: entry.time for entry in reversed(agent.entries("cancel"))}
    if told.keys() - agent.by_id.keys() or len(told) != len(agent.by_id) - spared:
        raise RuntimeError(f"{contender.name} told {len(told)} of {len(agent.by_id)} agents")
    await asyncio.sleep(0.15)
    return (max(told.values()) - began) * 1000, (settled - began) * 1000


async def trial(
    contender: Contender, tree: Node, runs: int = 1, phase: float = 0
) -> tuple[float, float]:
    return await cancelled(contender, await started(contender, tree, runs, phase))


def spread(samples: Sequence[tuple[float, float]]) -> Figures:
    told, settled = (sorted(column) for column in zip(*samples, strict=True))
    return {
        "told": statistics.median(told),
        "told_p95": told[-(-len(told) * 95 // 100) - 1],
        "settled": statistics.median(settled),
        "n": len(samples),
    }


async def latency(arena: Arena, names: Sequence[str], rounds: int, only: str = "") -> Figures:
    contenders, missing, figures = [], {}, {}
    for name in names:
        try:
            contenders.append(await enter(arena, name))
        except Missing as why:
            missing[name] = " ".join(str(why).split())
            print(f"Not measured: {name}, because {why}.", file=sys.stderr, flush=True)
    names = [contender.name for contender in contenders]
    for contender in contenders:
        await trial(contender, node(3, node(3)))
    for shape, tree in SHAPES.items():
        if only not in shape:
            continue
        samples: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
        for round in range(rounds):
            for contender in _chance.sample(contenders, len(contenders)):
                # A trial of the default rival takes up to 16 s.
                turns = range(0, rounds, 5 if contender.name == DEFAULT else 1)
                if round in turns:
                    # A rival's time depends on where between two heartbeats the cancel falls.
                    phase = (turns.index(round) + 0.5) / len(turns)
                    samples[contender.name].append(await trial(contender, tree, phase=phase))
        figures[shape] = {name: spread(samples[name]) for name in names}
    for contender in contenders:
        await contender.close()
    system = await arena.temporal.workflow_service.get_system_info(GetSystemInfoRequest())
    return {"shapes": figures, "missing": missing, "server": system.server_version}


async def _both(arena: Arena, measure: Callable[[Contender], Awaitable[Any]]) -> Figures:
    figures = {}
    for name in (OURS, TUNED):
        contender = await enter(arena, name)
        await trial(contender, node(3))
        figures[name] = await measure(contender)
        await contender.close()
    return figures


def _cpu_of(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def _cpu(contender: Contender) -> float:
    return _cpu_of(contender.arena.server_pid) + _cpu_of(contender.workers[0].pid)


async def idle(arena: Arena) -> Figures:
    """Cores that the server and the worker use while 100 agents do nothing."""

    async def measure(contender: Contender) -> float:
        handles = await started(contender, node(100))
        before = _cpu(contender)
        await asyncio.sleep(10)
        used = (_cpu(contender) - before) / 10
        await cancelled(contender, handles)
        return used

    return await _both(arena, measure)


async def full_slots(arena: Arena, rounds: int) -> Figures:
    """One worker has all its 100 slots taken and more steps queued; the other is free."""
    free, full = await enter(arena, OURS), await enter(arena, OURS)
    assert isinstance(full, Ours)
    hog = await full.client.start("hog", 120)
    samples: dict[str, list[tuple[float, float]]] = {"free": [], "full": []}
    for _ in range(rounds + 1):
        samples["free"].append(await trial(free, node(3)))
        samples["full"].append(await trial(full, node(3)))
    await hog.cancel()
    await hog.outcome()
    for contender in (free, full):
        await contender.close()
    return {name: spread(each[1:]) for name, each in samples.items()}


async def after_a_kill(arena: Arena, rounds: int) -> Figures:
    """The worker that runs the tree gets SIGKILL, and the cancel follows at once. Another is up."""

    async def measure(contender: Contender) -> Figures:
        samples = []
        for _ in range(rounds):
            handles = await started(contender, node(3))
            await contender.add_worker()
            await asyncio.sleep(1)
            contender.workers[-2].kill()
            await contender.workers[-2].wait()
            samples.append(await cancelled(contender, handles))
        return spread(samples)

    return await _both(arena, measure)


async def throughput(arena: Arena, rounds: int) -> Figures:
    """Runs of three agents that complete at once, 20 at a time."""
    contenders = [await enter(arena, name) for name in (OURS, TUNED)]
    arena.agent.behaviour = Behaviour(chunks=1)
    rates: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    cpu: dict[str, dict[str, float]] = {name: defaultdict(float) for name in rates}
    events = {}

    async def five(contender: Contender) -> list[str]:
        ids = []
        for _ in range(5):
            run = await contender.start(node(3))
            await run.settled()
            ids.append(run.id)
        return ids

    for round in range(rounds + 1):
        for contender in contenders:
            pids = {"worker": contender.workers[0].pid, "server": arena.server_pid}
            pids["caller and agents"] = os.getpid()
            before, began = {who: _cpu_of(pid) for who, pid in pids.items()}, time.monotonic()
            ids = await asyncio.gather(*(five(contender) for _ in range(20)))
            rates[contender.name].append(100 / (time.monotonic() - began))
            await asyncio.sleep(1)
            for who, pid in pids.items() if round else ():
                cpu[contender.name][who] += 1000 * (_cpu_of(pid) - before[who]) / (100 * rounds)
            runs = [await arena.temporal.get_workflow_handle(each[-1]).describe() for each in ids]
            events[contender.name] = statistics.median(run.history_length for run in runs)
    for contender in contenders:
        await contender.close()
    return {
        name: {"rate": statistics.median(each[1:]), "events": events[name], "cpu": cpu[name]}
        for name, each in rates.items()
    }


async def effect_calls(arena: Arena, rounds: int, count: int) -> Figures:
    """What each further call adds to a run, one after another, by the kind of call."""
    contender = Ours(OURS, arena)
    await contender.add_worker("dev.benchmarks.calls")

    async def run(kind: str, calls: int) -> tuple[float, int]:
        began = time.monotonic()
        started = await contender.client.start(kind, calls)
        outcome, ms = await started.outcome(), (time.monotonic() - began) * 1000
        if outcome.state != "completed" or len(outcome.steps) != calls + (kind != "steps"):
            raise RuntimeError(f"the run did not end well: {outcome}")
        return ms, (await arena.temporal.get_workflow_handle(started.id).describe()).history_length

    samples: dict[str, list[Figures]] = {"effects": [], "steps": []}
    for _ in range(rounds + 1):
        for kind in _chance.sample(list(samples), 2):
            one, many = await run(kind, 1), await run(kind, 1 + count)
            ms, events = ((more - less) / count for less, more in zip(one, many, strict=True))
            samples[kind].append({"ms": ms, "events": events})
    spaced = ((await run("spaced", 1 + count))[1] - (await run("spaced", 1))[1]) / count
    await contender.close()
    return {"spaced": spaced} | {
        kind: {key: statistics.median(each[key] for each in all[1:]) for key in ("ms", "events")}
        for kind, all in samples.items()
    }


async def scale(arena: Arena) -> Figures:
    """One tree of many agents, each size on a new worker. A workflow holds 1,000 at most."""
    figures: Figures = {}
    for tree in (node(100), node(1000), node(0, *[node(1000)] * 10)):
        contender = await enter(arena, OURS)
        await trial(contender, node(3))
        worker = psutil.Process(contender.workers[0].pid)
        before = worker.memory_info().rss
        handles = await started(contender, tree)
        grown = (worker.memory_info().rss - before) / 1e6
        samples = [await cancelled(contender, handles)]
        samples += [await trial(contender, tree) for _ in range(2 * (size(tree) <= 1000))]
        figures[size(tree)] = spread(samples) | {"mb": grown}
        await contender.close()
    return figures


async def bulk(arena: Arena) -> Figures:
    """1,000 runs of three agents, cancelled by their label, and then as many one by one."""
    contender = await enter(arena, OURS)
    assert isinstance(contender, Ours)
    await trial(contender, node(3))
    worker = psutil.Process(contender.workers[0].pid)
    before = worker.memory_info().rss

    async def by_label() -> None:
        receipt = await contender.client.cancel_all(labels=LABELS, wait=True)
        if not receipt.clean or len(receipt.runs) != 1000:
            raise RuntimeError(f"of {len(receipt.runs)} runs, not all are clean")

    await started(contender, node(3), 1000)
    figures: Figures = {"mb": (worker.memory_info().rss - before) / 1e6}
    all_of_them = Started("", by_label, lambda: asyncio.sleep(0))
    figures["by label"] = spread([await cancelled(contender, [all_of_them])])
    figures["one by one"] = spread([await trial(contender, node(3), 1000)])
    return figures


async def _actions_so_far(arena: Arena) -> float:
    """By the server's own count."""
    async with httpx.AsyncClient(trust_env=False) as http:
        lines = (await http.get(arena.server_metrics)).text.splitlines()
    ours = (each for each in lines if each.startswith("action{") and '="default"' in each)
    return sum(float(line.rpartition(" ")[2]) for line in ours)


async def waiting(arena: Arena) -> Figures:
    """All the Actions of a day in the namespace, with one worker and at most one run."""
    contender = await enter(arena, OURS)
    schedule = arena.temporal.get_schedule_handle(names.sweep_id(contender.queue))
    await trial(contender, node(3))
    await asyncio.sleep(5)
    before = await _actions_so_far(arena)
    await schedule.trigger()
    await asyncio.sleep(15)
    sweep = await _actions_so_far(arena) - before
    [interval] = (await schedule.describe()).schedule.spec.intervals
    await asyncio.sleep(10)  # To describe a schedule that has just run costs Actions too.

    async def without_sweeps() -> float:
        return await _actions_so_far(arena) - sweep * (await schedule.describe()).info.num_actions

    async def a_day() -> float:
        before = await without_sweeps()
        await asyncio.sleep(_WAIT)
        rest = (await without_sweeps() - before) / _WAIT
        return 86400 * (rest + sweep / interval.every.total_seconds())

    figures = {"an idle fleet": await a_day()}
    await started(contender, node(3))
    await asyncio.sleep(watches.PACES[0][0] + 10)
    return figures | {"the same with one waiting run": await a_day()}


async def actions(arena: Arena) -> Figures:
    """For runs of three agents."""
    contender, runs = await enter(arena, OURS), 100
    count = partial(_actions_so_far, arena)

    async def cost(seconds: float, since: float) -> float:
        await asyncio.sleep(seconds)
        return (await count() - since) / runs

    await trial(contender, node(3))
    before, arena.agent.behaviour = await count(), Behaviour(chunks=1)
    for _ in range(runs):
        await (await contender.start(node(3))).settled()
    figures = {"completed": await cost(2, before)}
    before = await count()
    handles = await started(contender, node(3), runs)
    figures["started"] = await cost(2, before)
    before = await count()
    await cancelled(contender, handles)
    return figures | {"cancelled": await cost(2, before)}


def start_up() -> Figures:
    """Milliseconds of CPU in a whole process, against one that only imports Temporal's client.

    The cancel names a config that is missing, so it ends with code 2 just before it would connect.
    """
    cancel = ["cancel", "x", "--config", "missing.yaml"]
    commands = {
        "countermand --help": (["-m", "countermand", "--help"], 0),
        "countermand cancel's imports": (["-m", "countermand", *cancel], 2),
        "import temporalio.client": (["-c", "import temporalio.client"], 0),
    }
    samples: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(15):
        for name, (arguments, code) in commands.items():
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
            if done.returncode != code:
                raise RuntimeError(f"{name} failed: {done.stderr}")
            used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            samples[name].append(used * 1000)
    return {name: statistics.median(each) for name, each in samples.items()}
