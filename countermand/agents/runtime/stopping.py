"""Stops one task: asks its agent to cancel it, and reads it back until it reads as ended.

    look it up        only if the reply to its send was lost
    ask               again and again, ever less often
    read it back      beside the asking, because a cancel may block for as long as the work does
    kill              after half the grace, if the agent has a way to
    report the end    with the output that was read back, and any doubt that is left

Only a read-back counts as a stop. Until there is one, an `obstacle` report says why not, from the
latest reply to a cancel and the latest read-back. Nothing here gives up: the worker cuts a stop off
when the grace ends, and the run's follow-up begins another.

This serves A2A, MCP and adapters. An ACP agent cannot be read back, and `acp/turn.py` stops it.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from time import monotonic, time
from typing import Any

from countermand.agents.base import Emit
from countermand.agents.runtime import endings
from countermand.agents.runtime.concurrency import cancel_all, pause
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.output import Output
from countermand.agents.runtime.remote import POLL_SECONDS, Remote, Update
from countermand.model.calls import Call, Report

# In seconds.
_FIRST_READ = 0.02
_FIRST_REPEAT, _LAST_REPEAT = 0.5, 5.0
_SLOW = 0.25
"""A request that has had no reply for so long is named as the obstacle."""
_UNANSWERED = 3.0
"""A cancel that has had no reply for so long is left open, and another is sent."""


class Stopper:
    def __init__(self, remote: Remote, call: Call, emit: Emit) -> None:
        self._remote = remote
        self._call = call.model_copy()
        self._emit = emit
        self._output = Output(remote.settings.max_bytes)
        self._requests: set[asyncio.Task[None]] = set()

        self._cancel_error: AgentError | None = AgentError("no answer", "it has not replied")
        """Of the latest cancel. None if the agent acknowledged it."""
        self._read_back: Update | AgentError | None = None
        """The latest, if there has been one."""
        self._obstacle: str | None = None

        self._cancel_answered = asyncio.Event()
        self._first_read_begun = asyncio.Event()
        self._first_read_done = asyncio.Event()

    async def stop(self) -> None:
        if self._call.task_id is None and not await self._look_up():
            return
        self._remote.first_reads[self._call.key] = self._first_read_done
        try:
            await self._begin_asking()
            await self._report_end(await self._read_until_ended())
        except AgentError as error:
            if error.kind != "no evidence":
                raise
            self._blocked(f"no evidence: {error.detail}")
        finally:
            self._first_read_done.set()
            self._remote.first_reads.pop(self._call.key, None)
            await cancel_all(self._requests)

    async def _look_up(self) -> bool:
        """Search until the agent lists the task. False if it has no way to list one."""
        self._blocked("send lost: the agent has not named a task")
        delay = _FIRST_READ
        while True:
            try:
                if task := await self._remote.find(self._call):
                    self._call.task_id = task.task_id
                    self._emit(Report(task_id=task.task_id, context_id=task.context_id))
                    return True
                self._blocked("send lost: the agent has not named a task, and lists none")
            except AgentError as error:
                self._blocked(f"send lost: no task was named, and look-up failed: {error}")
                if error.kind == "unsupported":
                    return False
            await asyncio.sleep(delay := min(2 * delay, POLL_SECONDS))

    # Asking

    async def _begin_asking(self) -> None:
        """Returns once the first cancel has a reply, or is slow to get one."""
        async with self._remote.turn():
            self._in_background(self._keep_asking())
            if self._remote.can_kill and (stop_by := self._call.stop_by):
                self._in_background(self._kill_in((stop_by - time()) / 2))
            if not await pause(_SLOW, self._cancel_answered):
                self._explain()

    async def _keep_asking(self) -> None:
        delay = _FIRST_REPEAT
        while True:
            if self._remote.backoff.remaining(urgent=True):
                self._cancel_error = AgentError("rate limited", "it has asked for a pause")
                await self._remote.backoff.wait(urgent=True)
            await asyncio.wait([self._in_background(self._ask())], timeout=_UNANSWERED)
            # In a large stop, repeats would hold up the first requests about other tasks.
            await self._first_read_begun.wait()
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LAST_REPEAT)

    async def _ask(self) -> None:
        try:
            await self._remote.cancel(self._call)
            self._cancel_error = None
        except AgentError as error:
            self._cancel_error = error
        self._cancel_answered.set()
        if self._cancel_error or self._read_back:
            self._explain()

    async def _kill_in(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        with suppress(AgentError):
            await self._remote.kill(self._call)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._requests.add(request := asyncio.create_task(work))
        request.add_done_callback(self._requests.discard)
        return request

    # Reading back

    async def _read_until_ended(self) -> Update:
        """Raises if the task has been told, and no read will show whether it has stopped."""
        delay = _FIRST_READ
        while True:
            began = monotonic()
            try:
                self._read_back = task = await self._read()
                if task.ended:
                    return task
                self._report_output(task)
            except AgentError as error:
                if error.kind == "no evidence" and self._cancel_error is None:
                    raise
                self._read_back = error
            self._first_read_done.set()
            self._explain()
            # A slow agent is read less often. The reply to a cancel cuts the pause short.
            await pause(max(delay, min(monotonic() - began, POLL_SECONDS)), self._cancel_answered)
            delay = min(1.5 * delay, POLL_SECONDS)

    async def _read(self) -> Update:
        async with self._remote.turn():
            self._first_read_begun.set()
            slow = asyncio.get_running_loop().call_later(_SLOW, self._explain)
            try:
                return await self._remote.get(self._call)
            finally:
                slow.cancel()

    # Reporting

    def _report_output(self, task: Update) -> None:
        """Of a task that has not stopped, since it may never. A watcher here reports its own."""
        if self._call.key not in self._remote.watchers and (chunks := self._output.read(task)):
            self._emit(Report(chunks=chunks, usage=task.usage))

    async def _report_end(self, task: Update) -> None:
        if watcher := self._remote.watchers.get(self._call.key):
            watcher(task)
        try:
            end = endings.ending(task, self._output)
        except AgentError:
            # Too much output to keep. The task has ended all the same.
            task.pieces, task.said, task.history = [], [], []
            end = endings.ending(task, self._output)
        # An answer on its way may begin another task. If this one is canceled, the run asks the
        # watcher that sent the answer.
        unplaced = self._call.unplaced and task.state != "canceled"
        end.unclean = (
            await endings.doubt_of_repeated_send(self._remote, self._call)
            or end.unclean
            or endings.doubt_of_lost_answer(self._remote, self._call, task, unplaced)
        )
        self._emit(end)

    def _explain(self) -> None:
        self._blocked(_obstacle(self._cancel_error, self._read_back))

    def _blocked(self, obstacle: str) -> None:
        if obstacle != self._obstacle:
            self._obstacle = obstacle
            self._emit(Report(obstacle=obstacle))


def _obstacle(cancel_error: AgentError | None, read_back: Update | AgentError | None) -> str:
    if isinstance(read_back, Update):
        lead, seen = "still working", f"the task still reads {read_back.state}"
        seen += f" ({read_back.note})" if read_back.note else ""
    else:
        lead = heading(read_back) if read_back else "unreachable"
        seen = f"the read-back gave {read_back or 'no answer'}"
    if cancel_error:
        return f"{heading(cancel_error)}: the cancel gave {cancel_error}; {seen}"
    return f"{lead}: the cancel was acknowledged, but {seen}"


def heading(error: AgentError) -> str:
    """The word that an obstacle begins with."""
    if error.kind == "not found":
        return "not found"
    return "unreachable" if error.kind in ("no connection", "no answer") else "refused"
