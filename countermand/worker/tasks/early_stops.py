"""Stops that a worker begins on word from the feed, before the task's run has asked for one.

Such a stop reports nothing. If the run's own stop comes to this worker, it takes this one's reports
in place of asking the agent again.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from functools import partial

from countermand.agents.base import Agent
from countermand.model.calls import ENDED, Call, Report
from countermand.model.messages import Job
from countermand.worker.tasks.batch import traced

_KEPT = 60.0
"""For how long a stop waits to be claimed, once its own time is up."""


class _Stop:
    def __init__(
        self, agent: Agent, call: Call, seconds: float, forget: Callable[[], object]
    ) -> None:
        self.expiry = asyncio.get_running_loop().call_later(seconds + _KEPT, forget)
        self.reports: list[Report] = []
        self.changed = asyncio.Event()
        self.task = asyncio.create_task(self._run(agent, call, seconds))
        self.task.add_done_callback(lambda _: self.changed.set())

    async def _run(self, agent: Agent, call: Call, seconds: float) -> None:
        with contextlib.suppress(Exception), traced(Job(action="stop", call=call)):
            async with asyncio.timeout(seconds), contextlib.aclosing(agent.stop(call)) as reports:
                async for report in reports:
                    self.reports.append(report)
                    self.changed.set()


class EarlyStops:
    def __init__(self) -> None:
        self._stops: dict[tuple[str, str | None], _Stop] = {}
        self._claimed: dict[tuple[str, str | None], int] = {}

    def begin(self, agent: Agent, call: Call, seconds: float) -> None:
        if (name := (call.key, call.task_id)) in self._stops or name in self._claimed:
            return
        self._stops[name] = _Stop(agent, call, seconds, forget=partial(self._stops.pop, name))

    async def stop(self, agent: Agent, call: Call) -> AsyncGenerator[Report, None]:
        """What `agent.stop(call)` gives."""
        name = (call.key, call.task_id)
        self._claimed[name] = self._claimed.get(name, 0) + 1
        if early := self._stops.pop(name, None):
            early.expiry.cancel()
        try:
            while early is not None and (early.reports or not early.task.done()):
                if not early.reports:
                    early.changed.clear()
                    await early.changed.wait()
                    continue
                ended = (report := early.reports.pop(0)).state in ENDED
                yield report
                if ended:
                    return
            async with contextlib.aclosing(agent.stop(call)) as reports:
                async for report in reports:
                    yield report
        finally:
            if early is not None:
                early.task.cancel()
            self._claimed[name] -= 1
            if not self._claimed[name]:
                del self._claimed[name]

    async def until_done(self, timeout: float) -> None:
        if tasks := [stop.task for stop in self._stops.values()]:
            await asyncio.wait(tasks, timeout=timeout)

    async def aclose(self) -> None:
        for stop in self._stops.values():
            stop.task.cancel()
        await self.until_done(5)
