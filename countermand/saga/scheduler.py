"""What workflow code asks of the loop: to do something later, to wait, or to run an activity."""

import asyncio
import contextlib
import heapq
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from countermand.model import limits, names, winddown
from countermand.model.entry import ActionEntry, Entry
from countermand.model.errors import clip, describe
from countermand.model.ledger import Ledger
from countermand.model.recorded import Recorded
from countermand.model.values import Keep, Reason

Send = Callable[[], int]
"""Issues commands, and gives their size in bytes."""

_EVICTIONS = 100


class Scheduler:
    def __init__(self, ledger: Ledger, grace: float) -> None:
        self.ledger = ledger
        ledger.moment = workflow.info().get_current_history_length
        self.grace = grace
        self.task_queue = workflow.info().task_queue
        self.pinned_to: str | None = None
        """The version of a pinned run's worker."""
        self.urgent: deque[Send] = deque()
        """Stops and undos."""
        self.forward: deque[Send] = deque()
        self.activities = 0
        """How many are pending."""
        self.stoppers: dict[str, Callable[[], object]] = {}
        """How to ask each live entry, other than an agent, to stop."""
        self.deciders: list[Callable[[], bool]] = []
        """Gathers and races. Each is called on every turn, until it says that it is done."""
        self.wake_when: list[Callable[[], bool]] = []
        """For news that comes with no event of its own."""
        self.hold_when: list[Callable[[], bool]] = []
        """No forward work starts while any of these holds."""
        self.paused = False
        """The wind-down waits to learn its reason."""
        self.frozen: set[object] = set()
        """Whoever knows that the ledger lacks entries. Nothing is decided, woken or started."""
        self.recorded = Recorded()
        """What the journal says, where the run's code is being replayed."""
        self.on_failed_undo: Callable[[], object] = lambda: None
        """Called when an undo has used its attempts, and may be tried again."""
        self._inbox: deque[Callable[[], object]] = deque()
        self._waiters: list[tuple[Callable[[], object], asyncio.Future[None]]] = []
        self._alarms: list[tuple[float, int, Callable[[], object]]] = []
        self._alarm_count = 0
        self._tasks: set[asyncio.Future[Any]] = set()
        self._awaited_at_close: dict[asyncio.Future[Any], Sequence[Entry]] = {}
        self._evictions: Counter[object] = Counter()
        self._seen = -1
        """The ledger's revision at the loop's last turn."""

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

    def await_at_close(self, future: asyncio.Future[Any], entries: Sequence[Entry]) -> None:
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
        """Run one of our own small activities, which are safe to repeat until they succeed.

        One that is given longer must heartbeat, or a worker's death would hold the run up so long.
        """
        if "start_to_close_timeout" in options:
            options.setdefault("heartbeat_timeout", timedelta(seconds=10))
        return await workflow.execute_activity(
            name,
            args=arguments,
            task_queue=names.control_queue(self.task_queue),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
            summary=name.removeprefix(names.PREFIX).replace("-", " "),
            **{"start_to_close_timeout": timedelta(seconds=5), **options},
        )

    def abandon(
        self,
        entry: Entry,
        reason: Reason,
        stop_by: float | None = None,
        *,
        insist: bool = False,
        keep: Keep = False,
    ) -> None:
        """Wind `entry` down. To `insist` is to stop it even if it may finish or be detached."""
        if insist and entry.reason is None:
            self.ledger.change(entry, on_cancel="cancel")
        winddown.abandon(self.ledger, entry, reason, stop_by or workflow.time() + self.grace, keep)

    def note_sending(self, entry: Entry) -> None:
        """Its undo must get the values that it is about to leave with."""
        if entry.key in self.recorded.computed and not workflow.unsafe.is_replaying():
            self.recorded.renew(self.ledger, entry)

    def placement(self, entry: ActionEntry, task_queue: str) -> dict[str, Any]:
        """Where an entry's activities run. A host may be gone for good, so none is awaited long."""
        if entry.host is None:
            return {"task_queue": task_queue}
        return {
            "task_queue": names.host_queue(task_queue, entry.host, self.pinned_to),
            "schedule_to_start_timeout": timedelta(seconds=limits.HOST_WAIT),
        }

    # For the loop.

    def has_news(self) -> bool:
        return self._seen != self.ledger.revision or any(is_so() for is_so in self.wake_when)

    def may_go_on(self) -> bool:
        return not self.frozen and not any(is_so() for is_so in self.hold_when)

    def run_due(self, now: float) -> None:
        while self._inbox:
            self._inbox.popleft()()
        while self._alarms and self._alarms[0][0] <= now:
            heapq.heappop(self._alarms)[2]()

    def run_deciders(self) -> None:
        """A failure climbs through nested gathers before the plan sees any part of it."""
        revision = -1
        while revision != self.ledger.revision:
            revision = self.ledger.revision
            deciders, self.deciders = self.deciders, []
            self.deciders[:0] = [decide for decide in deciders if not decide()]
        self._seen = revision if not self._inbox else -1

    def resume_waiters(self) -> bool:
        """True if any code is about to run."""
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

    def next_alarm(self) -> float | None:
        return self._alarms[0][0] if self._alarms else None


async def has_closed(run: str, task_queue: str, wait: bool) -> bool:
    """Whether another workflow has closed. To `wait` is to return only once it has."""
    return bool(await patiently(names.HAS_CLOSED, task_queue, run, wait))


async def patiently(name: str, task_queue: str, *arguments: object) -> Any:
    """Run one of our own activities that may wait for any length of time."""
    return await workflow.execute_activity(
        name,
        args=arguments,
        task_queue=names.control_queue(task_queue),
        start_to_close_timeout=timedelta(days=3650),
        heartbeat_timeout=timedelta(seconds=10),
        retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
    )


def is_being_evicted() -> bool:
    """The SDK has no public way to ask, but most of its calls then raise."""
    try:
        workflow.random()
    except BaseException:
        return True
    return False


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
