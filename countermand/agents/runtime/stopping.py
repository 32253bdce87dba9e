"""Asks a task to stop and reads it back, until the read-back shows an end.

Asking and reading run side by side, because a cancel may block for as long as the work does.
Nothing that the cancel says counts as a stop. It only explains why there has been none.
"""

import asyncio
from contextlib import suppress
from time import monotonic, time

from countermand.agents.runtime import endings
from countermand.agents.runtime.concurrency import Emit, cancel_all, pause
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.following import POLL_SECONDS
from countermand.agents.runtime.output import Output
from countermand.agents.runtime.remote import Remote, Update
from countermand.model.calls import Call, Report

_FIRST_READ, _READ_UNANSWERED = 0.02, 0.25
_FIRST_REPEAT, _LAST_REPEAT = 0.5, 5.0
_REPEAT_UNANSWERED = 3.0


class Stopper:
    def __init__(self, remote: Remote, call: Call, emit: Emit) -> None:
        self._remote = remote
        self._call = call.model_copy()
        self._emit = emit
        self._output = Output(remote.settings.max_bytes)
        self._obstacle: str | None = None
        self._requests: set[asyncio.Task[None]] = set()
        self._answered = asyncio.Event()
        self._out_of_line = asyncio.Event()
        self._read_once = asyncio.Event()
        self._answer: AgentError | None = AgentError("no answer", "it has not replied")
        """What the latest cancel was answered with. None is success."""
        self._reading: AgentError | Update | None = None

    async def stop(self) -> None:
        if self._call.task_id is None and not await self._look_up():
            return
        self._remote.first_reads[self._call.key] = self._read_once
        try:
            async with self._remote.turn():
                self._requests.add(asyncio.create_task(self._keep_asking()))
                if self._remote.can_kill and (stop_by := self._call.stop_by):
                    self._requests.add(asyncio.create_task(self._kill_in((stop_by - time()) / 2)))
                if not await pause(_READ_UNANSWERED, self._answered):
                    self._explain()
            task = await self._read_until_ended()
            if watcher := self._remote.watchers.get(self._call.key):
                watcher(task)
            last = self._ending(task)
            # Of a canceled task, the run asks the watcher that sent the answer.
            unplaced = self._call.unplaced and task.state != "canceled"
            last.unclean = (
                await endings.doubt_of_repeated_send(self._remote, self._call)
                or last.unclean
                or endings.doubt_of_lost_answer(self._remote, self._call, task, unplaced)
            )
            self._emit(last)
        except AgentError as error:
            if error.kind != "no evidence":
                raise
            self._blocked(f"no evidence: {error.detail}")
        finally:
            self._read_once.set()
            self._remote.first_reads.pop(self._call.key, None)
            await cancel_all(self._requests)

    def _ending(self, task: Update) -> Report:
        try:
            return endings.ending(task, self._output)
        except AgentError:
            # Too much output to keep. The task has ended all the same.
            task.pieces, task.said, task.history = [], [], []
            return endings.ending(task, self._output)

    async def _look_up(self) -> bool:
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

    async def _keep_asking(self) -> None:
        delay = _FIRST_REPEAT
        while True:
            if self._remote.backoff.remaining(urgent=True):
                self._answer = AgentError("rate limited", "it has asked for a pause")
                await self._remote.backoff.wait(urgent=True)
            request = asyncio.create_task(self._ask())
            self._requests.add(request)
            request.add_done_callback(self._requests.discard)
            await asyncio.wait([request], timeout=_REPEAT_UNANSWERED)
            await self._out_of_line.wait()
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LAST_REPEAT)

    async def _ask(self) -> None:
        try:
            await self._remote.cancel(self._call)
            self._answer = None
        except AgentError as error:
            self._answer = error
        self._answered.set()
        if self._answer or self._reading:
            self._explain()

    async def _kill_in(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        with suppress(AgentError):
            await self._remote.kill(self._call)

    async def _read_until_ended(self) -> Update:
        """Raises if the task has been told, and no read will show whether it has stopped."""
        delay = _FIRST_READ
        while True:
            began = monotonic()
            try:
                self._reading = task = await self._read()
                if self._counts(task):
                    return task
                self._keep(task)
            except AgentError as error:
                if error.kind == "no evidence" and self._answer is None:
                    raise
                self._reading = error
            self._read_once.set()
            self._explain()
            await pause(max(delay, min(monotonic() - began, POLL_SECONDS)), self._answered)
            delay = min(1.5 * delay, POLL_SECONDS)

    async def _read(self) -> Update:
        async with self._remote.turn():
            self._out_of_line.set()
            # A read-back that hangs must leave a reason behind too.
            slow = asyncio.get_running_loop().call_later(_READ_UNANSWERED, self._explain)
            try:
                return await self._remote.get(self._call)
            finally:
                slow.cancel()

    def _counts(self, task: Update) -> bool:
        """Whether this read-back is the end of the matter."""
        return task.ended

    def _keep(self, task: Update) -> None:
        """Report the output of a task that has not stopped, since it may never."""
        if self._call.key not in self._remote.watchers and (chunks := self._output.read(task)):
            self._emit(Report(chunks=chunks, usage=task.usage))

    def _explain(self) -> None:
        self._blocked(_obstacle(self._answer, self._reading))

    def _blocked(self, obstacle: str) -> None:
        if obstacle != self._obstacle:
            self._obstacle = obstacle
            self._emit(Report(obstacle=obstacle))


def _obstacle(answer: AgentError | None, reading: AgentError | Update | None) -> str:
    if isinstance(reading, Update):
        seen = f"the task still reads {reading.state}"
        seen += f" ({reading.note})" if reading.note else ""
    else:
        seen = f"the read-back gave {reading or 'no answer'}"
    if answer:
        return f"{heading(answer)}: the cancel gave {answer}; {seen}"
    if isinstance(reading, Update):
        return f"still working: the cancel was acknowledged, but {seen}"
    lead = heading(reading) if reading else "unreachable"
    return f"{lead}: the cancel was acknowledged, but {seen}"


def heading(error: AgentError) -> str:
    """The word that an obstacle begins with."""
    if error.kind == "not found":
        return "not found"
    return "unreachable" if error.kind in ("no connection", "no answer") else "refused"
