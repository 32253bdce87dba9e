"""Makes an `Agent` of a `Remote`, with a `Follower` for each task and a `Stopper` for each stop."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from countermand.agents.base import Emit, Reports
from countermand.agents.runtime.concurrency import cancel_all
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.following import Follower
from countermand.agents.runtime.remote import Remote
from countermand.agents.runtime.scrubbed_reports import scrubbed
from countermand.agents.runtime.stopping import Stopper
from countermand.model.calls import Call, Report

Work = Callable[[Call, Emit], Coroutine[Any, Any, None]]


class RemoteAgent:
    """Implements `Agent`. Making one does no I/O."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self.protocol, self.scrubber = remote.protocol, remote.scrubber

    async def prepare(self) -> Report | None:
        return None

    def start(self, call: Call) -> Reports:
        return scrubbed(self._relay(self._start, call, _fault), self.scrubber)

    def watch(self, call: Call) -> Reports:
        return scrubbed(self._relay(self._watch, call, _fault), self.scrubber)

    def answer(self, call: Call) -> Reports:
        return scrubbed(self._relay(self._answer, call, _fault), self.scrubber)

    def stop(self, call: Call) -> Reports:
        return scrubbed(self._relay(self._stop, call, _unreachable), self.scrubber)

    async def aclose(self) -> None:
        await self._remote.aclose()

    async def _start(self, call: Call, emit: Emit) -> None:
        await (await self._follower(call, emit)).start()

    async def _watch(self, call: Call, emit: Emit) -> None:
        await (await self._follower(call, emit)).watch()

    async def _answer(self, call: Call, emit: Emit) -> None:
        await (await self._follower(call, emit)).answer()

    async def _stop(self, call: Call, emit: Emit) -> None:
        await Stopper(self._remote, call, emit).stop()

    async def _follower(self, call: Call, emit: Emit) -> Follower:
        return Follower(self._remote, call, emit)

    async def _relay(self, work: Work, call: Call, failed: Callable[[str], Report]) -> Reports:
        """What `work` emits, and any error as a last report. Closing the generator cancels it."""
        reports: asyncio.Queue[Report | None] = asyncio.Queue()

        async def run() -> None:
            try:
                await work(call, reports.put_nowait)
            except Exception as error:
                why = str(error) if isinstance(error, AgentError) else self.scrubber.describe(error)
                reports.put_nowait(failed(why))
            finally:
                reports.put_nowait(None)

        task = asyncio.create_task(run())
        try:
            while (report := await reports.get()) is not None:
                yield report
        finally:
            await cancel_all([task])


def _fault(why: str) -> Report:
    return Report(fault=why)


def _unreachable(why: str) -> Report:
    return Report(obstacle=f"unreachable: {why}")
