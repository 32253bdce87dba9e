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
from collections.abc import Callable
from functools import partial
from typing import Any

from temporalio import workflow

from countermand.model import journal, limits, names, winddown
from countermand.model.ledger import Ledger, Page
from countermand.saga import continuation, patches, undos
from countermand.saga.agent_dispatch import AgentDispatch
from countermand.saga.scheduler import Scheduler

# Temporal wedges at 2,000 pending activities. Stops may use the room that other sends leave.
_ROOM = 1700
_ROOM_FOR_STOPS = 1990


class Loop(Scheduler):
    def __init__(self, ledger: Ledger, grace: float) -> None:
        super().__init__(ledger, grace)
        self.agents = AgentDispatch(self)
        self.stoppers: dict[str, Callable[[], object]] = {}
        """How to ask each live entry, other than an agent, to stop."""
        self.deciders: list[Callable[[], bool]] = []
        """Gathers and races. Each is called on every turn, until it says that it is done."""
        self.paused = False
        """The wind-down waits to learn its reason."""
        self.frozen = False
        """The ledger is known to lack entries, so nothing is decided, woken or started."""
        self._out_of_room = False
        self._timers: set[float] = set()
        self._task, self._sent = 0, 0

    # What a run adds.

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
                if (not self.frozen and self._resume_waiters()) or self.has_news():
                    self.wake()
                    continue
                self._send()
                if self.has_news():
                    continue
                if done():
                    return
                self._set_timer(wake_at)
                self.flush()

    def needs_new_history(self) -> bool:
        """The wind-down has no room for more undos, and those that it began have ended."""
        owned = filter(self.ledger.owns, self.ledger.entries.values())
        return self._out_of_room and not any(entry.undo_state == "running" for entry in owned)

    def flush(self, memo: dict[str, Any] | None = None) -> None:
        memo = dict(memo or {})
        if page := self.ledger.turn_page():
            self.recorded.correct_spend(self.ledger, page)
            if journal.is_large(page) and (values := journal.take_values(page)):
                memo[names.VALUES] = values.plain()
            *ahead, page = self._divide(page)
            for each in ahead:
                workflow.upsert_memo({names.JOURNAL: each.plain()})
            memo[names.JOURNAL] = page.plain()
        self.publish(memo)

    def _divide(self, page: Page) -> list[Page]:
        """Into pages that each stay out of the store. What a replay writes is not kept."""
        count = self.recorded.next_write()
        if count is not None and workflow.unsafe.is_replaying():
            ahead = count - 1 if count and patches.is_on(names.PAGES_PATCH) else 0
            return [Page(format=page.format)] * ahead + [page]
        is_divided = journal.is_large(page) and patches.is_on(names.PAGES_PATCH)
        return journal.divide(page) if is_divided else [page]

    def _decide(self) -> float | None:
        now = workflow.time()
        while self._inbox:
            self._inbox.popleft()()
        while self._alarms and self._alarms[0][0] <= now:
            heapq.heappop(self._alarms)[2]()
        self.review()
        self.agents.sessions.review()
        # A failure climbs through nested gathers before the plan sees any part of it.
        revision = None
        while revision != self.ledger.revision:
            revision = self.ledger.revision
            deciders, self.deciders = self.deciders, []
            self.deciders[:0] = [decide for decide in deciders if not decide()]
        self._seen = revision if not self._inbox else -1
        if self.paused or self.frozen or self._out_of_room:
            return None
        plan = winddown.plan(self.ledger, now, patches.is_on)
        for entry in plan.tell:
            if entry.kind == "agent":
                self.agents.stop(entry)
            elif stopper := self.stoppers.get(entry.key):
                stopper()
        self.urgent.extend(partial(undos.start, self, entry) for entry in plan.undo)
        self._out_of_room = bool(plan.undo) and continuation.is_out_of_room(self.ledger)
        return plan.wake_at

    def _resume_waiters(self) -> bool:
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
        self._sent += self.agents.send_jobs(hold_answers=self.frozen)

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
