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
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from countermand.model import journal, limits, names, winddown
from countermand.model.entry import ActionEntry, TaskEntry
from countermand.model.errors import clip
from countermand.model.ledger import Page
from countermand.model.messages import StepHeader
from countermand.model.outcome import undo_argument
from countermand.model.transcript import Chunk
from countermand.saga import (
    continuation,
    memo_size,
    metrics,
    patches,
    payloads,
    priorities,
    step_header,
)
from countermand.saga.scheduler import Scheduler, explain, failure_of
from countermand.saga.sends import AgentDispatch

# Temporal wedges at 2,000 pending activities. Stops may use the room that other sends leave.
_ROOM = 1700
_ROOM_FOR_STOPS = 1990


class Loop:
    """A run gives it `review`, which is called on every turn before anything is decided, and
    `publish`, which writes the memo each time that the loop has gone quiet.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        agents: AgentDispatch,
        review: Callable[[], object] = lambda: None,
        publish: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        self.scheduler, self.agents, self.ledger = scheduler, agents, scheduler.ledger
        self._review, self._publish = review, publish
        self._out_of_room = False
        self._timers: set[float] = set()
        self._task, self._sent = 0, 0

    async def drive(self, done: Callable[[], bool]) -> None:
        """Turn until `done`. The journal's last page is left for the caller to `flush`."""
        scheduler = self.scheduler
        scheduler.wake()
        while True:
            # Temporal's own cancel lands here. It shows in `workflow.cancellation_reason()`.
            with contextlib.suppress(asyncio.CancelledError):
                await workflow.wait_condition(scheduler.has_news)
                wake_at = self._decide()
                if (not scheduler.frozen and scheduler.resume_waiters()) or scheduler.has_news():
                    scheduler.wake()
                    continue
                self._send()
                if scheduler.has_news():
                    continue
                if done():
                    return
                self._set_timer(wake_at)
                self.flush()

    def _decide(self) -> float | None:
        scheduler, now = self.scheduler, workflow.time()
        scheduler.run_due(now)
        self._review()
        self.agents.sessions.review()
        scheduler.run_deciders()
        if scheduler.paused or scheduler.frozen or self._out_of_room:
            return None
        plan = winddown.plan(self.ledger, now, patches.is_on)
        for entry in plan.tell:
            if isinstance(entry, TaskEntry):
                self.agents.stop(entry)
            elif stopper := scheduler.stoppers.get(entry.key):
                stopper()
        scheduler.urgent.extend(partial(_start_undo, scheduler, entry) for entry in plan.undo)
        self._out_of_room = bool(plan.undo) and continuation.is_out_of_room(self.ledger)
        return plan.wake_at

    def _send(self) -> None:
        scheduler = self.scheduler
        if (task := workflow.info().get_current_history_length()) != self._task:
            self._task, self._sent = task, 0
        if scheduler.activities < _ROOM_FOR_STOPS:
            self._sent += self.agents.send_stops()  # These become the activity in worker/stop.py.
        for queue in [scheduler.urgent] + [scheduler.forward] * scheduler.may_go_on():
            while queue and self._sent < limits.TASK_BYTES and scheduler.activities < _ROOM:
                self._sent += queue.popleft()()
        self._sent += self.agents.send_jobs(hold_answers=bool(scheduler.frozen))

    def _set_timer(self, wake_at: float | None) -> None:
        """Keep a timer running for the next thing due. One that is no longer needed just fires."""
        scheduler, now = self.scheduler, workflow.time()
        times = [time for time in (scheduler.next_alarm(), wake_at) if time is not None]
        if (scheduler.urgent or scheduler.forward) and self._sent >= limits.TASK_BYTES:
            times.append(now)
        if times and (due := min(times)) < min(self._timers, default=float("inf")):
            self._timers.add(due)
            asyncio.get_running_loop().call_later(
                max(due - now, 0.001), scheduler.post, partial(self._timers.discard, due)
            )

    def needs_new_history(self) -> bool:
        """The wind-down has no room for more undos, and those that it began have ended."""
        return self._out_of_room and not any(
            entry.undo_state == "running" for entry in self.ledger.owned(ActionEntry)
        )

    # The journal.

    def flush(self, memo: dict[str, Any] | None = None) -> None:
        memo = dict(memo or {})
        if page := self.ledger.turn_page():
            self.scheduler.recorded.correct_spend(self.ledger, page)
            if journal.is_large(page) and (values := journal.take_values(page)):
                memo[names.VALUES] = values.plain()
            *ahead, page = self._divide(page)
            for each in ahead:
                workflow.upsert_memo({names.JOURNAL: each.plain()})
            memo[names.JOURNAL] = page.plain()
        if self._publish is not None:
            self._publish(memo)
        elif memo:
            workflow.upsert_memo(memo)
        if page is not None and self._must_abridge() and patches.is_on(names.SMALL_MEMO_PATCH):
            memo_size.abridge()

    def _must_abridge(self) -> bool:
        was = self.scheduler.recorded.was_abridged() if workflow.unsafe.is_replaying() else None
        return memo_size.is_too_large() if was is None else was

    def _divide(self, page: Page) -> list[Page]:
        """Into pages that each stay out of the store. What a replay writes is not kept."""
        count = self.scheduler.recorded.next_write()
        if count is not None and workflow.unsafe.is_replaying():
            ahead = count - 1 if count and patches.is_on(names.PAGES_PATCH) else 0
            return [Page(format=page.format)] * ahead + [page]
        is_divided = journal.is_large(page) and patches.is_on(names.PAGES_PATCH)
        return journal.divide(page) if is_divided else [page]


# Undos.


def _start_undo(scheduler: Scheduler, entry: ActionEntry) -> int:
    assert entry.undo is not None
    if entry.input_lost:
        why = f"{entry.undo} cannot run: the store has lost its input"
        scheduler.ledger.change(entry, undo_state="failed", undo_error=why)
        return 0
    undo = undo_argument(scheduler.ledger, entry)
    argument = payloads.pack(undo)
    header = StepHeader(key=entry.key, task_queue=scheduler.task_queue, has_undo=True, is_undo=True)
    with step_header.preparing(partial(step_header.attach, header)):
        scheduler.activity(
            entry.undo,
            partial(_undo_ended, scheduler, entry),
            arg=argument,
            activity_id=names.undo_id(entry.step_key),
            summary=clip(f"undo {scheduler.ledger.path(entry)}", 100),
            start_to_close_timeout=timedelta(seconds=entry.undo_timeout),
            retry_policy=RetryPolicy(
                maximum_attempts=1 if entry.undo_retry else entry.undo_attempts
            ),
            priority=priorities.URGENT,
            **scheduler.placement(entry, scheduler.task_queue),
        )
    place = {name: value for name, value in undo.items() if name in ("host", "cwd", "sessions")}
    return payloads.cost(argument, less=[place])


def _undo_ended(scheduler: Scheduler, entry: ActionEntry, undo: asyncio.Future[Any]) -> None:
    ledger = scheduler.ledger
    if ledger.root.superseded_by is not None:
        ledger.change(entry, released=False)  # A person's word is good for one try.
    if error := failure_of(undo):
        _undo_failed(scheduler, entry, error)
        return
    ledger.change(entry, undo_state="done", undo_error=None, undo_retry=False)
    if (part := payloads.as_file(undo.result())) is not None:
        ledger.publish(entry, Chunk(id=entry.key, name=part.filename, parts=[part], complete=True))


def _undo_failed(scheduler: Scheduler, entry: ActionEntry, error: BaseException) -> None:
    cause = error.__cause__
    is_refused = isinstance(cause, ApplicationError) and cause.non_retryable
    if isinstance(cause, ApplicationError) and cause.type == names.STILL_RUNNING:
        is_refused = False  # Its worker only keeps Temporal from starting a retry beside it.
        scheduler.ledger.change(entry, stop_by=workflow.time() + scheduler.grace)
    if not entry.undo_retry:
        metrics.count("failed_undos", undo=str(entry.undo))
    may_retry = not is_refused and scheduler.ledger.root.superseded_by is None
    scheduler.ledger.change(
        entry,
        undo_state="failed",
        undo_error=f"{entry.undo} failed: {explain(error)}",
        undo_retry=may_retry and patches.is_on(names.UNDO_RETRY_PATCH),
    )
    if entry.undo_retry:
        scheduler.on_failed_undo()
