"""The faults. Each takes one part away and brings it back; those of different parts overlap."""

import asyncio
import contextlib
import re
import shutil
import signal
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random

from temporalio.service import RPCError

from countermand import CountermandError
from countermand.model.names import feed_id
from countermand.testing import SimulatedAgent
from dev.chaos.callers import Caller
from dev.chaos.fleet import RELEASED, Fleet, Process
from dev.chaos.worker import DEAD_FEED, FULL_STORE

Fault = Callable[[Random], Awaitable[None]]


def faketime() -> Path:
    """The library that skews a process's clock."""
    for library in Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"):
        return library
    raise CountermandError("skewed clocks need libfaketime; install your system's package of it")


class Faults:
    def __init__(
        self, fleet: Fleet, callers: Sequence[Caller], seed: int, tally: Counter[str]
    ) -> None:
        self._fleet = fleet
        self._world = fleet.world
        self._callers = callers
        self._seed = seed
        self._tally = tally
        self._busy: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._hand: list[str] = []
        self._for_any_version: dict[str, Fault] = {
            "workers killed": self._kill_worker,
            "workers frozen": self._freeze_worker,
            "workers cut off from Temporal": self._partition,
            "Temporal killed": self._kill_temporal,
            "gateway killed": lambda _: self._restart(fleet.gateway),
            "agents cut off": self._cut_agent,
            "agents restarted with no memory": partial(self._cut_agent, forget=True),
            "429 storms": self._throttle,
            "bank cut off": self._cut_bank,
        }
        self._all: dict[str, Fault] = {
            **self._for_any_version,
            "clocks skewed": self._skew,
            "deploys that do not replay": self._deploy_badly,
            "feed dead": self._kill_feed,
        }
        if fleet.has_folder:
            self._all["store full"] = partial(self._switch, FULL_STORE)
            self._all["store missing"] = self._hide_store
            self._all["store loses files for good"] = self._lose_files

    async def inject(self, number: int) -> None:
        """Faults are dealt like cards: one of each kind, then three more kills of a worker."""
        dice = Random(f"{self._seed}/fault/{number}")
        if self._fleet.is_old:
            name = dice.choice(list(self._for_any_version))
        else:
            deck = ["workers killed"] * 3 + dice.sample(list(self._all), len(self._all))
            self._hand = self._hand or deck
            name = self._hand.pop()
        await self._all[name](dice)
        self._tally[name] += 1

    async def upgrade(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for process in (*self._fleet.workers, self._fleet.gateway):
                await stack.enter_async_context(self._busy[process])
            await self._fleet.upgrade()
        self._tally[f"upgrades from {RELEASED}"] += 1

    # Workers

    async def _restart(self, process: Process) -> None:
        async with self._busy[process]:
            await process.end()
            await process.start()

    async def _kill_worker(self, dice: Random) -> None:
        await self._restart(dice.choice(self._fleet.workers))

    async def _freeze_worker(self, dice: Random) -> None:
        async with self._busy[worker := dice.choice(self._fleet.workers)]:
            with worker.silenced():
                worker.send(signal.SIGSTOP)
                # The longest outlasts a watcher's heartbeat, so its work is given away.
                await asyncio.sleep(dice.choice([1, 4, 18]))
                worker.send(signal.SIGCONT)

    async def _partition(self, dice: Random) -> None:
        async with self._busy[relay := dice.choice(self._fleet.relays)]:
            with self._fleet.workers[self._fleet.relays.index(relay)].silenced():
                await relay.partition(dice.choice([1, 4, 18]), lossy=dice.random() < 0.5)

    async def _run_with(self, worker: Process, seconds: float, **variables: str) -> None:
        async with self._busy[worker]:
            await worker.end(signal.SIGTERM)
            await worker.start(**variables)
            await asyncio.sleep(seconds)
            await worker.end(signal.SIGTERM)
            await worker.start()

    async def _skew(self, dice: Random) -> None:
        await self._run_with(
            dice.choice(self._fleet.workers),
            12,
            LD_PRELOAD=str(faketime()),
            FAKETIME=dice.choice(["-90", "-4", "+4", "+90"]),
            FAKETIME_DONT_FAKE_MONOTONIC="1",
            FAKETIME_FORCE_MONOTONIC_FIX="0",
        )

    async def _deploy_badly(self, dice: Random) -> None:
        """It is rolled back. Until then, an operator winds down a few of the stranded runs."""
        async with self._busy["deploy"], asyncio.TaskGroup() as tasks:
            for worker in self._fleet.workers:
                tasks.create_task(self._run_with(worker, 6, DOES_NOT_REPLAY="1"))
            await asyncio.sleep(9)
            for caller in [caller for caller in self._callers if caller.is_open][:3]:
                tasks.create_task(self._wind_down(caller))

    async def _wind_down(self, caller: Caller) -> None:
        with contextlib.suppress(CountermandError, TimeoutError):
            if caller.id in ((await caller.run.show()).stranded or ()):
                self._tally["stranded runs wound down"] += 1
                await asyncio.wait_for(caller.run.wind_down(), 5)

    # Temporal, the feed and the store

    async def _kill_temporal(self, dice: Random) -> None:
        async with self._busy["Temporal"], contextlib.AsyncExitStack() as stack:
            for worker in self._fleet.workers:
                stack.enter_context(worker.silenced())
            await self._fleet.kill_temporal()
            await asyncio.sleep(dice.random())
            await self._fleet.start_temporal()

    async def _switch(self, name: str, dice: Random) -> None:
        async with self._busy[name]:
            (switch := self._fleet.folder / name).touch()
            await asyncio.sleep(dice.choice([4, 12]))
            switch.unlink()

    async def _kill_feed(self, dice: Random) -> None:
        client = self._fleet.client
        with contextlib.suppress(RPCError):
            await client.temporal.get_workflow_handle(feed_id(client.task_queue)).terminate()
        await self._switch(DEAD_FEED, dice)

    async def _hide_store(self, dice: Random) -> None:
        """As when its volume is not mounted: it reads as empty, and takes new values."""
        store, aside = self._fleet.folder / "store", self._fleet.folder / "store-aside"
        async with self._busy["store"]:
            store.mkdir(exist_ok=True)
            store.rename(aside)
            await asyncio.sleep(dice.choice([4, 12]))
            for file in aside.glob("*/*"):
                (place := store / file.relative_to(aside)).parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)
            shutil.rmtree(aside)

    async def _lose_files(self, dice: Random) -> None:
        """Most files of up to three open or unclean runs. A file is known by the labels in it."""
        async with self._busy["store"]:
            files = defaultdict[str, list[Path]](list)
            for file in (self._fleet.folder / "store").glob("??/[0-9a-f]*"):
                with contextlib.suppress(FileNotFoundError):
                    for name in set(re.findall(rb"(run-\d+):", file.read_bytes())):
                        files[name.decode()].append(file)
            exposed = [c for c in self._callers if c.can_lose_files and c.record["name"] in files]
            for caller in dice.sample(exposed, min(len(exposed), 3)):
                theirs = files[caller.record["name"]]
                caller.record["lost_files"] = True
                for file in dice.sample(theirs, max(1, len(theirs) * 3 // 4)):
                    file.unlink(missing_ok=True)

    # The other sides

    async def _cut_agent(self, dice: Random, forget: bool = False) -> None:
        """The MCP server goes with it."""
        agent, seconds = dice.choice(list(self._world.agents.values())), dice.choice([0.2, 2, 6])
        await asyncio.gather(self._cut_a2a(agent, seconds, forget), self._cut_mcp(seconds, forget))

    async def _cut_mcp(self, seconds: float, forget: bool) -> None:
        async with self._busy[server := self._world.http_tools]:
            await server.go_offline()
            if forget:
                server.forget()
            await asyncio.sleep(seconds)
            await server.__aenter__()

    async def _cut_a2a(self, agent: SimulatedAgent, seconds: float, forget: bool) -> None:
        async with self._busy[agent]:
            await agent.go_offline()
            if forget:
                self._world.forget(agent)
            await asyncio.sleep(seconds)
            await agent.go_online()

    async def _throttle(self, dice: Random) -> None:
        for agent in self._world.agents.values():
            agent.deployment.throttle(dice.choice([1, 3, 8]), retry_after=dice.random() < 0.5)

    async def _cut_bank(self, dice: Random) -> None:
        async with self._busy["bank"]:
            bank = self._world.bank
            bank.port = int(bank.url.rpartition(":")[2])
            await bank.__aexit__()
            await asyncio.sleep(dice.choice([0.2, 2, 6]))
            await bank.__aenter__()
