"""The faults. Each takes one part away and brings it back; those of different parts overlap."""

import asyncio
import signal
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from random import Random

from dev.chaos.fleet import Fleet, Process
from dev.chaos.world import World

Fault = Callable[[Random], Awaitable[None]]


class Faults:
    def __init__(self, fleet: Fleet, world: World, seed: int, tally: Counter[str]) -> None:
        self.exits = 0
        """Processes that were found to have ended unasked."""
        self._fleet = fleet
        self._world = world
        self._seed = seed
        self._tally = tally
        self._busy: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._deck: list[tuple[str, Fault]] = [
            *[("workers killed", self._kill_worker)] * 3,
            *[("workers frozen", self._freeze_worker)] * 2,
            ("Temporal killed", self._kill_temporal),
            ("gateway killed", lambda dice: self._restart(self._fleet.gateway, dice)),
            ("agents cut off", self._cut_agent),
            ("agents restarted with no memory", lambda dice: self._cut_agent(dice, forget=True)),
            ("bank cut off", self._cut_bank),
        ]

    async def inject(self, number: int) -> None:
        """Faults are dealt like cards, so that every ten have one of each kind."""
        round, place = divmod(number, len(self._deck))
        name, fault = Random(f"{self._seed}/{round}").sample(self._deck, len(self._deck))[place]
        await fault(Random(f"{self._seed}/fault/{number}"))
        self._tally[name] += 1

    async def _kill_worker(self, dice: Random) -> None:
        await self._restart(dice.choice(self._fleet.workers), dice)

    async def _restart(self, process: Process, dice: Random) -> None:
        async with self._busy[process]:
            self.exits += process.exited
            await process.kill()
            await asyncio.sleep(dice.random())
            await process.start()

    async def _freeze_worker(self, dice: Random) -> None:
        worker = dice.choice(self._fleet.workers)
        async with self._busy[worker]:
            worker.send(signal.SIGSTOP)
            # The longest outlasts a watcher's heartbeat, so it wakes to find its work given away.
            await asyncio.sleep(dice.choice([1, 4, 12]))
            worker.send(signal.SIGCONT)

    async def _kill_temporal(self, dice: Random) -> None:
        async with self._busy[self._fleet]:
            await self._fleet.kill_temporal()
            await asyncio.sleep(dice.random())
            await self._fleet.start_temporal()

    async def _cut_agent(self, dice: Random, forget: bool = False) -> None:
        agent = dice.choice(list(self._world.agents.values()))
        async with self._busy[agent]:
            await agent.go_offline()
            if forget:
                self._world.forget(agent)
            await asyncio.sleep(dice.choice([0.2, 2, 6]))
            await agent.go_online()

    async def _cut_bank(self, dice: Random) -> None:
        bank = self._world.bank
        async with self._busy["bank"]:
            bank.port = int(bank.url.rpartition(":")[2])
            await bank.__aexit__()
            await asyncio.sleep(dice.choice([0.2, 2, 6]))
            await bank.__aenter__()
