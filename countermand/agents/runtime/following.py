"""Sends a message and follows its task until it ends or asks a question.

The stream of the send gives output and progress as they come. Whenever it is silent, absent, or
claims an end, the task is read back. A read-back ends the watch, unless the agent has no store or a
stale one. A broken stream is not resumed: a subscription has no position to resume from, and makes
some servers store chunks twice.

If a stream shows an end, and the store does not know the task or has not moved, the stream is
believed. If the store shows the task at work, the run is not clean. fasta2a takes an answer as a
new task, so an answer whose reply is lost leaves the child unclean, unless the task's history shows
that its agent takes answers in the same task.
"""

import asyncio
import random
from contextlib import aclosing
from time import monotonic

from countermand.agents.base import NO_DETACH, Emit
from countermand.agents.runtime import endings
from countermand.agents.runtime.concurrency import cancel_all, pause
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.output import Output
from countermand.agents.runtime.remote import POLL_SECONDS, Remote, Update
from countermand.model.calls import ENDED, Call, Report
from countermand.model.transcript import Chunk

_FIRST_POLL = 0.05
# Read-backs a second, over all of an agent's tasks in one worker.
_RATE_BESIDE_STREAMS = 25
_RATE_WITHOUT = 100
_BYTES_A_SECOND = 2_000_000
_BUSY_STREAM_SECONDS = 15
"""Even a stream that never falls silent is checked this often."""
_DRAIN_SILENCE, _DRAIN_MOST = 0.2, 5
_BROKEN_READS = 3
_NO_STORE_SECONDS, _STALE_SECONDS = 1, 15
_CONTRADICTED = "its stream said that it had ended, but it is still stored as working"


class Follower:
    """Follows one task, once: by `start`, `watch` or `answer`."""

    def __init__(self, remote: Remote, call: Call, emit: Emit) -> None:
        self._asking: str | None = None
        self._remote = remote
        self._settings, self._lag = remote.settings, remote.lag_seconds
        self._call = call.model_copy()
        self._emit = emit
        self._output = Output(self._settings.max_bytes)
        self._told = Report(task_id=call.task_id, context_id=call.context_id)
        self._wake = asyncio.Event()

        self._listener: asyncio.Task[None] | None = None
        self._streaming = False
        """The send's reply is open, and is the source of output."""
        self._claim: Update | None = None
        """The end or the question that the stream gave, which awaits a read-back."""
        self._direct: Update | None = None
        """The latest message of a reply that has had nothing but messages. More may follow."""
        self._verdict: Report | None = None
        """The last report, if the reply to the send decides it."""
        self._lost = "no worker recorded the reply"
        self._offered: Update | None = None
        self._answered: str | None = None
        """The stamp of the question that has been answered, while the task may still show it."""
        self._unplaced = call.question is not None
        """The run has given an answer, and may not know yet which task has taken it."""
        self._declined = False
        """The answer was turned away, and waits to be sent again."""

        self._interval = _FIRST_POLL
        self._weight = 0
        self._lagging = False
        self._broken_reads = 0
        self._stored: tuple[object, float] = None, 0
        """How the task has read since the stream gave its end, and since when."""
        self._contradicted = False
        # When there was last news, a read-back, any usable answer, and an open reply.
        self._news_at = self._read_at = self._alive_at = self._closed_at = monotonic()

    async def start(self) -> None:
        if self._remote.local and self._call.on_cancel == "detach":
            return self._emit(Report(state="unsent", detail=NO_DETACH))
        if self._remote.local:
            self._emit(Report(held=True, local=True))
        return await self._follow(send=self._call)

    async def watch(self) -> None:
        await self._follow(send=None)

    async def answer(self) -> None:
        if self._remote.local:
            return await self._remote.hand_over(self._call)
        # New chunks continue the artifacts of earlier turns, so those must be known first.
        while (task := await self._read()) is None:
            if self._verdict:
                return self._emit(self._verdict)
            await asyncio.sleep(POLL_SECONDS)
        if task.resting and (
            task.ended or self._call.question not in (None, endings.question_of(task))
        ):
            self._place()
            return await self._finish(self._conclude(task))
        self._tell(task, self._output.read(task))
        if not task.resting:
            # It has moved on: by an earlier attempt at this answer, or by a sign-in elsewhere.
            return await self.watch()
        self._answered = task.stamp
        key = f"{self._call.key}-{self._call.turn}"
        return await self._follow(send=self._call.model_copy(update={"key": key}))

    async def _follow(self, send: Call | None) -> None:
        self._remote.watchers[self._call.key] = self._offer
        if send:
            self._streaming = True
            self._listener = asyncio.create_task(self._listen(send))
        try:
            await self._finish(await self._until_rest())
        except AgentError as error:
            self._emit(Report(fault=str(error)))
        finally:
            if self._remote.watchers.get(self._call.key) == self._offer:
                del self._remote.watchers[self._call.key]
            await cancel_all([self._listener] if self._listener else [])

    async def _finish(self, last: Report) -> None:
        if last.state in ENDED:
            last.unclean = (
                await endings.doubt_of_repeated_send(self._remote, self._call) or last.unclean
            )
        self._emit(last)

    def _offer(self, task: Update) -> None:
        if task.task_id == (self._call.task_id or task.task_id):
            self._offered = task
            self._wake.set()

    @property
    def _listening(self) -> bool:
        return self._listener is not None and not self._listener.done()

    # The reply to the send

    async def _listen(self, send: Call) -> None:
        try:
            while delay := await self._hear(send):
                self._declined = True
                await asyncio.sleep(delay)
                self._declined = False
        finally:
            self._streaming = False
            self._closed_at = monotonic()
            self._wake.set()

    async def _hear(self, send: Call) -> float | None:
        """Send, and take in the reply. Gives a delay if an answer should be tried again."""
        try:
            async with aclosing(self._remote.send(send)) as updates:
                async for update in updates:
                    self._take(update)
                    if update.task_id in (None, self._call.task_id):
                        self._place()
            self._lost = "the reply named no task"
            if self._direct and self._call.task_id is None:
                self._verdict = self._conclude(self._direct)
            self._claim = self._claim or self._direct
        except AgentError as error:
            self._lost = str(error)
            if error.kind == "broken reply":
                self._verdict = Report(fault=str(error))
            elif error.declined and send.task_id is None:
                self._verdict = endings.unsent(self._remote, error)
            elif error.declined:
                # The task exists, so a declined answer must not be reported as `unsent`.
                if error.retry_in is not None:
                    return max(error.retry_in, POLL_SECONDS)
                self._place()
                self._verdict = Report(fault=f"the answer was refused: {error}")
        return None

    def _take(self, update: Update) -> None:
        self._alive_at = monotonic()
        known = self._call.task_id
        if known and update.task_id not in (None, known):
            if not ((self._answered or self._unplaced) and update.kind == "task"):
                return
            # fasta2a takes an answer as a new task. That is now the one to follow and to stop.
            self._call.task_id, self._answered = update.task_id, None
        is_direct = update.kind == "message" and (known is None or self._direct is not None)
        self._direct = update if is_direct else None
        if self._is_stale(update):
            return
        chunks: list[Chunk] = []
        if self._streaming and update.kind == "task":
            chunks = self._output.read(update, witnessed=update.ended)
        elif self._streaming:
            chunks = [chunk for piece in update.pieces for chunk in self._output.streamed(piece)]
        if self._streaming and update.said and not update.resting:
            chunks += self._output.spoken(update.said)
        if self._tell(update, chunks):
            self._news_at, self._lagging = monotonic(), False
        if update.state:
            self._claim = update if update.resting else None
        if update.resting:
            self._interval = 0
            self._wake.set()

    def _place(self) -> None:
        if self._unplaced:
            self._unplaced = False
            self._emit(Report(placed=True))

    def _is_stale(self, update: Update) -> bool:
        """Whether this is the question that has just been answered."""
        if self._answered is None or update.state is None:
            return False
        same = update.kind == "task" and update.stamp == self._answered and not update.ended
        if same and (self._listening or monotonic() - self._closed_at < self._lag):
            return True
        self._answered = None
        return False

    # Read-backs

    async def _until_rest(self) -> Report:
        while True:
            if self._listener and self._listener.done():
                self._listener.result()
            if self._verdict:
                return self._verdict
            if not self._offered and (delay := self._due() - monotonic()) > 0:
                await pause(delay * random.uniform(1, 1.1), self._wake)
                continue
            task = self._offered or await self._read_beside_stream()
            self._offered = None
            self._read_at = monotonic()
            self._interval = min(max(2 * self._interval, _FIRST_POLL), POLL_SECONDS)
            if task is None or self._is_stale(task):
                continue
            if task.ended and self._declined:
                self._place()
            elif task.ended:
                await self._await_reply()
            if task.kind == "task" and task.task_id != self._call.task_id:
                continue
            if task.state == "input-required" and (self._remote.local or task.moves_on):
                self._ask(task)
                continue
            if task.resting:
                await self._drain()
                return self._conclude(task)
            if last := self._despite_a_stale_store(task):
                return last
            self._place()
            self._weight = sum(part.weight() for piece in task.pieces for part in piece.parts)
            if self._streaming and self._output.lags(task):
                # Twice in a row with no news between: the stream has hung.
                self._streaming, self._lagging = not self._lagging, True
            self._tell(task, [] if self._streaming else self._output.read(task))

    def _despite_a_stale_store(self, task: Update) -> Report | None:
        """A stream may claim an end too early, so it counts only once the store has stood still."""
        claim = self._claim
        if claim is None or not claim.ended or self._remote.local:
            return None
        if (seen := (task.stamp, task.pieces)) != self._stored[0]:
            self._stored = seen, monotonic()
        is_behind = self._output.is_ahead_of(task)
        self._contradicted = not is_behind
        if monotonic() - self._stored[1] < (self._lag if is_behind else _STALE_SECONDS):
            return None
        last = self._conclude(claim)
        last.unclean = last.unclean or (None if is_behind else _CONTRADICTED)
        return last

    def _due(self) -> float:
        """When to read back next. Many tasks, or a large one, are read less often."""
        if self._claim:
            return self._read_at + self._interval
        rate = _RATE_BESIDE_STREAMS if self._streaming else _RATE_WITHOUT
        least = max(len(self._remote.watchers) / rate, self._weight / _BYTES_A_SECOND)
        if not self._streaming:
            return self._read_at + max(self._interval, least)
        silent = max(self._news_at, self._read_at) + max(POLL_SECONDS, least)
        return min(silent, self._read_at + max(_BUSY_STREAM_SECONDS, 10 * least))

    async def _read_beside_stream(self) -> Update | None:
        """A read-back, given up if the stream or `stop` has an end first, since it may hang."""
        claim = self._claim
        reading = asyncio.create_task(self._read())
        reading.add_done_callback(lambda _: self._wake.set())
        try:
            while not (
                reading.done() or self._offered or self._verdict or self._claim is not claim
            ):
                await pause(POLL_SECONDS, self._wake)
            return reading.result() if reading.done() else self._offered
        finally:
            await cancel_all([reading])

    async def _read(self) -> Update | None:
        """The task as stored. None if it cannot be had now; `_verdict` is set if it never will."""
        if self._call.task_id is None:
            await self._look_up()
            if self._call.task_id is None:
                return None
        if self._claim and (reading := self._remote.first_reads.get(self._call.key)):
            await reading.wait()
            if self._offered:
                return self._offered
        try:
            task = await self._remote.get(self._call)
        except AgentError as error:
            self._verdict = self._verdict or self._give_up(error)
            return None
        self._alive_at, self._broken_reads = monotonic(), 0
        return task

    def _give_up(self, error: AgentError) -> Report | None:
        if error.kind == "no evidence":
            return Report(fault=error.detail)
        missing = error.kind in ("not found", "unsupported")
        waited, claim = monotonic() - self._alive_at, self._claim
        has_no_store = missing and not self._contradicted
        if has_no_store and claim and (claim.kind == "message" or waited > _NO_STORE_SECONDS):
            return self._conclude(claim)
        self._broken_reads += error.kind == "broken reply"
        may_lag = waited <= self._lag
        is_excused = may_lag and self._remote.garbles_while_lagging
        broken = self._broken_reads >= _BROKEN_READS and not is_excused
        hopeless = broken or (missing and not may_lag)
        if waited > self._settings.patience or (hopeless and (self._claim or not self._streaming)):
            return Report(fault=f"the task cannot be read back: {error}")
        return None

    async def _look_up(self) -> None:
        outcome, hopeless = "no such task is listed", False
        try:
            if found := await self._remote.find(self._call):
                self._tell(found, [])
        except AgentError as error:
            outcome, hopeless = f"it cannot be looked up: {error}", error.kind == "unsupported"
        if self._call.task_id or self._verdict:
            return
        if self._listening:
            if monotonic() - self._alive_at < self._settings.patience:
                return
            self._lost = f"no reply in {self._settings.patience:g} s"
        elif not hopeless and monotonic() - self._closed_at < self._settings.look_up_for:
            return
        lost = f"send lost: {self._lost}; {outcome}"
        resend = self._settings.lost_send == "resend"
        self._verdict = Report(state="resend", detail=lost) if resend else Report(fault=lost)

    async def _await_reply(self) -> None:
        """The task's end has overtaken the answer, which may yet start a task of its own."""
        limit = monotonic() + self._lag
        while self._unplaced and self._listening and monotonic() < limit:
            await pause(_FIRST_POLL, self._wake)

    def _ask(self, task: Update) -> None:
        """Report a question, and go on following: the answer is handed over by another call."""
        self._claim = None
        if self._told.state != "input-required" or self._asking != endings.question_of(task):
            self._told.state, self._asking = "input-required", endings.question_of(task)
            question = endings.ending(task, self._output)
            question.moves_on = task.moves_on
            self._emit(question)

    async def _drain(self) -> None:
        """Let a stream that is behind the read-back catch up, since its chunks are the better."""
        limit = monotonic() + _DRAIN_MOST
        while self._streaming and not self._claim and monotonic() < limit:
            before = self._news_at
            if not await pause(_DRAIN_SILENCE, self._wake) and self._news_at == before:
                return

    # Reports

    def _conclude(self, task: Update) -> Report:
        claim = self._claim or task
        witnessed = bool(self._claim) or (self._streaming and task.state == "canceled")
        report = endings.ending(task, self._output, witnessed)
        if claim.usage:
            report.usage = claim.usage.at_least(report.usage or claim.usage)
        if claim.state == task.state:
            report.detail = report.detail or (claim.note if task.state != "completed" else None)
            report.unclean = report.unclean or claim.unclean
        if task.ended:
            unplaced = self._unplaced and self._call.unplaced
            report.unclean = report.unclean or endings.doubt_of_lost_answer(
                self._remote, self._call, task, unplaced
            )
        self._streaming = False
        return report

    def _tell(self, update: Update, chunks: list[Chunk]) -> bool:
        """Report what is new in an update. Says whether anything was."""
        call, told = self._call, self._told
        call.task_id = call.task_id or update.task_id
        call.context_id = update.context_id or call.context_id
        facts = {
            "task_id": call.task_id,
            "context_id": call.context_id,
            "state": None if update.resting and self._asking else "working",
            "progress": None if update.resting or self._output.speech.in_pieces else update.note,
            "usage": update.usage and update.usage.at_least(told.usage or update.usage),
            "streaming": self._streaming and self._remote.streams,
        }
        news = {name: fact for name, fact in facts.items() if fact and fact != getattr(told, name)}
        for name, fact in news.items():
            setattr(told, name, fact)
        if news or chunks:
            self._emit(Report.model_validate({**news, "chunks": chunks}))
        return bool(news or chunks)
