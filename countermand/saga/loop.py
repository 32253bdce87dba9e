"""The loop that carries out a ledger inside a workflow.

Nothing leaves the workflow except from here, and only once all other code has gone quiet. One turn
of the loop therefore sees all that has arrived, a cancel included, before anything new starts:

1. take in what has finished;
2. let gathers and races decide, and the wind-down plan;
3. wake the code that was waiting, and if there was any, let it run and begin again;
4. send: stops first, then undos, then whatever forward work is still wanted;
5. write the journal, in the same transaction as those sends.
"""

import asyncio
import contextlib
import heapq
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from countermand.model import journal, limits, names, winddown
from countermand.model.calls import AncestorCancel
from countermand.model.entry import Entry
from countermand.model.errors import clip, describe
from countermand.model.feed import Lineage
from countermand.model.ledger import Ledger, Page
from countermand.model.outcome import undo_argument
from countermand.model.transcript import Chunk
from countermand.model.values import Reason
from countermand.saga import legacy, metrics, payloads
from countermand.saga.agent_dispatch import AgentDispatch

Send = Callable[[], int]
"""Issues commands, and gives their size in bytes."""

# Temporal wedges at 2,000 pending activities. Stops may use the room that other sends leave.
_ROOM = 1700
_ROOM_FOR_STOPS = 1990
_EVICTIONS = 100


class Loop:
    def __init__(self, ledger: Ledger, grace: float) -> None:
        self.ledger = ledger
        ledger.moment = workflow.info().get_current_history_length
        self.grace = grace
        self.task_queue = workflow.info().task_queue
        self.agents = AgentDispatch(self)
        self.stoppers: dict[str, Callable[[], object]] = {}
        """How to ask each live entry, other than an agent, to stop."""
        self.deciders: list[Callable[[], bool]] = []
        """Called on every turn, until they say that they are done."""
        self.paused = False
        """The wind-down waits to learn its reason."""
        self.frozen = False
        """The ledger is known to lack entries, so nothing is decided, woken or started."""
        self.urgent: deque[Send] = deque()
        self.forward: deque[Send] = deque()
        self._inbox: deque[Callable[[], object]] = deque()
        self._waiters: list[tuple[Callable[[], object], asyncio.Future[None]]] = []
        self._alarms: list[tuple[float, int, Callable[[], object]]] = []
        self._alarm_count = 0
        self._timers: set[float] = set()
        self._tasks: set[asyncio.Future[Any]] = set()
        self._awaited_at_close: dict[asyncio.Future[Any], list[Entry]] = {}
        self._evictions: Counter[object] = Counter()
        self.activities = 0
        self._task, self._sent = 0, 0
        self._seen = -1

    # What the rest of the workflow asks of the loop.

    def wake(self) -> None:
        """Have the loop take another turn."""
        self._seen = -1

    def post(self, action: Callable[[], object]) -> None:
        """Do this in the loop, where an exception fails the workflow task and is not lost."""
        self._inbox.append(action)
        self.wake()

    def at(self, time: float, action: Callable[[], object]) -> None:
        self._alarm_count += 1
        heapq.heappush(self._alarms, (time, self._alarm_count, action))
        self.wake()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a turn of the loop in which `condition` holds."""
        future = asyncio.get_running_loop().create_future()
        try:
            workflow.random()  # Raises during eviction, when the loop would never wake us.
        except BaseException:
            self._evictions[task := asyncio.current_task()] += 1
            if self._evictions[task] > _EVICTIONS:
                await future  # Code that swallows every exception would spin. Here it stays.
            raise
        self._waiters.append((condition, future))
        self.wake()
        await future

    def follow(
        self,
        work: Coroutine[Any, Any, Any] | asyncio.Future[Any],
        then: Callable[[asyncio.Future[Any]], object] | None = None,
    ) -> asyncio.Future[Any]:
        """Let `work` run, and call `then` in the loop when it is done, however it ends."""
        future = asyncio.ensure_future(work)
        self._tasks.add(future)

        def done(_: object) -> None:
            self._tasks.discard(future)
            failure_of(future)  # Marks it as seen, which keeps asyncio from logging it.
            if then is not None:
                self.post(partial(then, future))

        future.add_done_callback(done)
        return future

    def await_at_close(self, future: asyncio.Future[Any], entries: list[Entry]) -> None:
        """Note that `future` will be done a moment after these entries have ended."""
        self._awaited_at_close[future] = entries
        future.add_done_callback(self._awaited_at_close.pop)

    async def last_activities(self) -> None:
        """Wait for those. One that ended as the workflow closed would make Temporal replay it."""
        due = [
            f for f, entries in self._awaited_at_close.items() if not any(e.live for e in entries)
        ]
        if due:
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(lambda: all(f.done() for f in due), timeout=1)

    def activity(
        self, name: str, then: Callable[[asyncio.Future[Any]], object], **options: Any
    ) -> asyncio.Future[Any]:
        def done(future: asyncio.Future[Any]) -> None:
            self.activities -= 1
            then(future)

        handle = workflow.start_activity(name, result_type=RawValue, **options)
        self.activities += 1
        return self.follow(handle, done)

    async def control(self, name: str, *arguments: object, **options: Any) -> Any:
        """Run one of our own small activities, which are safe to repeat until they succeed."""
        return await workflow.execute_activity(
            name,
            args=arguments,
            task_queue=names.control_queue(self.task_queue),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
            **{"start_to_close_timeout": timedelta(seconds=5), **options},
        )

    def abandon(
        self, entry: Entry, reason: Reason, stop_by: float | None = None, *, insist: bool = False
    ) -> None:
        """Wind `entry` down. To `insist` is to stop it even if it may finish or be detached."""
        if insist and entry.reason is None:
            self.ledger.change(entry, on_cancel="cancel")
        winddown.abandon(self.ledger, entry, reason, stop_by or workflow.time() + self.grace)

    # What a subclass adds.

    def lineage(self, work: Entry | None = None) -> Lineage | None:
        """Where work that starts now stands in its tree."""
        return None

    def inherit_cancel(self, cancel: AncestorCancel) -> None:
        """A worker has stopped some work for this cancel, which the run may not have seen."""

    def has_news(self) -> bool:
        return self._seen != self.ledger.revision

    def may_go_on(self) -> bool:
        """Whether forward work may start."""
        return True

    def review(self) -> None:
        """Called on every turn, before anything is decided."""

    def publish(self, memo: dict[str, Any]) -> None:
        """Called when the loop has gone quiet, with the journal's next page if there is one."""
        if memo:
            workflow.upsert_memo(memo)

    # The loop.

    async def drive(self, done: Callable[[], bool]) -> None:
        """Turn until `done`. The journal's last page is left for the caller to `flush`."""
        self.wake()
        while True:
            # Temporal's own cancel lands here. It shows in `workflow.cancellation_reason()`.
            with contextlib.suppress(asyncio.CancelledError):
                await workflow.wait_condition(self.has_news)
                wake_at = self._decide()
                if (not self.frozen and self._wake()) or self.has_news():
                    self.wake()
                    continue
                self._send()
                if self.has_news():
                    continue
                if done():
                    return
                self._set_timer(wake_at)
                self.flush()

    def flush(self, memo: dict[str, Any] | None = None) -> None:
        memo = dict(memo or {})
        if page := self.ledger.turn_page():
            if journal.is_large(page):
                page = self._keep_out_of_store(page, memo)
            memo[names.JOURNAL] = page.plain()
        self.publish(memo)

    def _keep_out_of_store(self, page: Page, memo: dict[str, Any]) -> Page:
        """Write what must go ahead of a large page's end, and give that end."""
        if values := journal.take_values(page):
            memo[names.VALUES] = values.plain()
        if journal.is_large(page) and legacy.is_current():
            *ahead, page = journal.divide(page)
            for each in ahead:
                workflow.upsert_memo({names.JOURNAL: each.plain()})
        return page

    def _decide(self) -> float | None:
        now = workflow.time()
        while self._inbox:
            self._inbox.popleft()()
        while self._alarms and self._alarms[0][0] <= now:
            heapq.heappop(self._alarms)[2]()
        self.review()
        # A failure climbs through nested gathers before the plan sees any part of it.
        revision = None
        while revision != self.ledger.revision:
            revision = self.ledger.revision
            deciders, self.deciders = self.deciders, []
            self.deciders[:0] = [judge for judge in deciders if not judge()]
        self._seen = revision if not self._inbox else -1
        if self.paused or self.frozen:
            return None
        plan = winddown.plan(self.ledger, now)
        for entry in plan.tell:
            if entry.kind == "agent":
                self.agents.stop(entry)
            elif stopper := self.stoppers.get(entry.key):
                stopper()
        self.urgent.extend(partial(self._undo, entry) for entry in plan.undo)
        return plan.wake_at

    def _wake(self) -> bool:
        waiters, self._waiters, woke = self._waiters, [], False
        for condition, future in waiters:
            if future.done():
                woke = True  # Its task was cancelled, and has yet to run.
            elif condition():
                future.set_result(None)
                woke = True
            else:
                self._waiters.append((condition, future))
        return woke

    def _send(self) -> None:
        if (task := workflow.info().get_current_history_length()) != self._task:
            self._task, self._sent = task, 0
        if self.activities < _ROOM_FOR_STOPS:
            self._sent += self.agents.send_stops()
        for queue in (self.urgent, self.forward) if self.may_go_on() else (self.urgent,):
            while queue and self._sent < limits.TASK_BYTES and self.activities < _ROOM:
                self._sent += queue.popleft()()
        self._sent += self.agents.send_jobs()

    def _set_timer(self, wake_at: float | None) -> None:
        """Keep a timer running for the next thing due. One that is no longer needed just fires."""
        now = workflow.time()
        times = [self._alarms[0][0]] if self._alarms else []
        if wake_at is not None:
            times.append(wake_at)
        if (self.urgent or self.forward) and self._sent >= limits.TASK_BYTES:
            times.append(now)
        if times and (due := min(times)) < min(self._timers, default=float("inf")):
            self._timers.add(due)
            asyncio.get_running_loop().call_later(
                max(due - now, 0.001), self.post, partial(self._timers.discard, due)
            )

    def _undo(self, entry: Entry) -> int:
        def done(future: asyncio.Future[Any]) -> None:
            if error := failure_of(future):
                why = f"{entry.undo} failed: {explain(error)}"
                self.ledger.change(entry, undo_state="failed", undo_error=why)
                metrics.count("failed_undos", undo=str(entry.undo))
            else:
                self.ledger.change(entry, undo_state="done", undo_error=None)
                if (part := payloads.as_file(future.result())) is not None:
                    chunk = Chunk(id=entry.key, name=part.filename, parts=[part], complete=True)
                    self.ledger.publish(entry, chunk)

        assert entry.undo is not None
        if entry.input_lost:
            why = f"{entry.undo} cannot run: the store has lost its input"
            self.ledger.change(entry, undo_state="failed", undo_error=why)
            return 0
        argument = payloads.pack(undo_argument(self.ledger, entry))
        self.activity(
            entry.undo,
            done,
            arg=argument,
            activity_id=names.undo_id(entry.key),
            summary=clip(f"undo {self.ledger.path(entry)}", 100),
            start_to_close_timeout=timedelta(seconds=entry.undo_timeout),
            retry_policy=RetryPolicy(maximum_attempts=entry.undo_attempts),
            **self.placement(entry, self.task_queue),
        )
        return payloads.cost(argument)

    def placement(self, entry: Entry, task_queue: str) -> dict[str, Any]:
        """Where an entry's activities run. A host may be gone for good, so none is awaited long."""
        if entry.host is None:
            return {"task_queue": task_queue}
        return {
            "task_queue": names.host_queue(task_queue, entry.host),
            "schedule_to_start_timeout": timedelta(seconds=limits.HOST_WAIT),
        }


async def has_closed(run: str, task_queue: str, wait: bool) -> bool:
    """Whether another workflow has closed. To `wait` is to return only once it has."""
    closed = await workflow.execute_activity(
        names.HAS_CLOSED,
        args=[run, wait],
        task_queue=names.control_queue(task_queue),
        start_to_close_timeout=timedelta(days=3650),
        heartbeat_timeout=timedelta(seconds=10),
        retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
    )
    return bool(closed)


def failure_of(future: asyncio.Future[Any]) -> BaseException | None:
    return asyncio.CancelledError() if future.cancelled() else future.exception()


def explain(error: BaseException) -> str:
    """What went wrong in an activity, without Temporal's wrapping."""
    if isinstance(error, ActivityError) and error.cause is not None:
        error = error.cause
    return (
        clip(" ".join(str(error).split()))
        if isinstance(error, ApplicationError)
        else describe(error)
    )
