"""Sees to the end of work that a closed run started, on which this workflow has no handle."""

import asyncio
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import workflow

from countermand.model import limits, names, recovery, winddown
from countermand.model.entry import ActionEntry, Entry, RunEntry, StepEntry, TaskEntry, only
from countermand.model.errors import clip
from countermand.model.messages import DEPENDENCY_FAILED, ChildSnapshot, WorkflowEnd
from countermand.model.outcome import unclean
from countermand.model.values import Reason
from countermand.saga import patches
from countermand.saga.loop import Loop
from countermand.saga.unseen import UnseenAttempts

HORIZON = 7 * 86400.0
"""For how long unconfirmed children are asked again, and failed undos tried again, unprompted."""
READING = timedelta(minutes=5)
"""How long an activity may take to read histories."""
_LONGEST_PAUSE = 3600.0
_ROUND = 5.0


def pause_at(age: float) -> float:
    """How long to wait for the next try, so long after the first."""
    return min(max(age / 8, 1), _LONGEST_PAUSE)


class Recovery:
    def __init__(self, loop: Loop, entries: Iterable[Entry], closed_at: float) -> None:
        self._scheduler, self._agents = loop.scheduler, loop.agents
        self._ledger = loop.ledger
        self._keys: set[str] = set()
        self._began = workflow.time()
        self._reading = 0
        self._unseen = UnseenAttempts(loop.scheduler, self._give_up_on)
        self._keeps_asking = True
        for entry in entries:
            self._keys.add(entry.key)
            if self._ledger.owns(entry) and isinstance(entry, ActionEntry):
                self._wait_out(entry, closed_at)
        loop.scheduler.post(self._keep_asking)

    def _covers(self, entry: Entry) -> bool:
        return any(each.key in self._keys for each in (entry, *self._ledger.ancestors(entry)))

    def _wait_out(self, entry: ActionEntry, closed_at: float) -> None:
        """An attempt that the run left in flight can no longer report, but it may still act."""
        if isinstance(entry, StepEntry) and entry.live and entry.raw in (None, "activity"):
            ends = closed_at + (entry.timeout or 0)
            if patches.is_on(names.OVERRUN_PATCH if entry.undo else names.ATTEMPTS_PATCH):
                ends += limits.ATTEMPT_SLACK  # For its worker to say that it could not end it.
            self._scheduler.at(ends, partial(self._give_up_on, entry))
        if entry.undo_state == "running":
            slack = limits.ATTEMPT_SLACK * patches.is_on(names.OVERRUN_PATCH)
            self._scheduler.at(
                closed_at + entry.undo_timeout + slack, partial(self._owe_again, entry)
            )

    def _owe_again(self, entry: ActionEntry) -> None:
        if entry.is_overrunning:
            self._ledger.change(entry, stop_by=workflow.time() + self._scheduler.grace)
        self._ledger.change(entry, undo_state=None)

    def _give_up_on(self, step: ActionEntry) -> None:
        self._ledger.move(step, "canceled", overdue=step.overdue or step.undo is None)
        self.undo_if_failed(step)

    def undo_if_failed(self, call: Entry) -> None:
        """For an `@effect` call that a step left running, in a run that is not wound down."""
        if call.attempt is not None and call.reason is None and call.decided and not call.succeeded:
            note = clip(f"{call.name} failed: {call.error or 'its worker was lost'}", 500)
            self._scheduler.abandon(call, Reason(code=DEPENDENCY_FAILED, note=note))

    def _keep_asking(self) -> None:
        now = workflow.time()
        age = now - self._began
        self._keeps_asking = self.ask() and age < HORIZON
        if self._keeps_asking:
            self._scheduler.at(now + pause_at(age), self._keep_asking)

    def mind_overruns(self) -> None:
        """A worker that has just told of one may die before it can tell of its end."""
        overrunning = (each for each in self._ledger.owned(ActionEntry) if each.is_overrunning)
        if not self._keeps_asking and self._unseen.worth_asking(overrunning):
            self._keeps_asking = True
            self._scheduler.post(self._keep_asking)

    def ask(self) -> bool:
        """Ask once more after all that has not been seen to end. False if there is nothing."""
        ledger, agents = self._ledger, self._agents
        faults = [e for e in unclean(ledger, ledger.root) if ledger.owns(e) and self._covers(e)]
        tasks = [entry for entry in only(TaskEntry, faults) if entry.live]
        for entry in tasks:
            if entry.on_cancel != "cancel":
                if not entry.watched:
                    agents.watch(entry)
            elif entry.told and entry.overdue and not agents.is_stopping(entry):
                ledger.change(entry, stop_by=workflow.time() + _ROUND)
                agents.stop(entry)
        workflows = [entry for entry in only(StepEntry, faults) if entry.raw == "workflow"]
        children = self._children()
        if not self._reading:
            self.read_children()
            for child in workflows:
                self._look(names.CHECK_WORKFLOW, child.plain(), partial(self._checked, child))
        is_closed = ledger.root.settled_at is not None and ledger.root.execution is not None
        left = self._unseen.left_in_flight(faults) if is_closed else []
        self._unseen.ask(attempted := self._unseen.worth_asking(faults), left)
        return bool(tasks or workflows or children or attempted or left)

    def _children(self) -> list[RunEntry]:
        return list(filter(self._covers, recovery.unsettled_children(self._ledger)))

    def read_children(self) -> None:
        """Read the histories of the child delegations that may know more than this ledger."""
        if children := self._children():
            self._look(names.LOOK_IN, [child.plain() for child in children], self._children_read)

    def _look(self, activity: str, argument: object, then: Callable[[Any], object]) -> None:
        def done(look: asyncio.Future[Any]) -> None:
            self._reading -= 1
            then(look.result())

        self._reading += 1
        look = self._scheduler.control(activity, argument, start_to_close_timeout=READING)
        self._scheduler.follow(look, done)

    def _children_read(self, snapshots: list[Any]) -> None:
        for snapshot in map(ChildSnapshot.model_validate, snapshots):
            with self._ledger.applying_news([snapshot.key]):
                recovery.apply_snapshot(self._ledger, snapshot, patches.is_on)
            child = self._ledger.get(RunEntry, snapshot.key)
            if child and child.live and child.cause is not None and not child.overdue:
                self._ledger.change(child, lease=workflow.time() + winddown.LEASE)

    def _checked(self, child: Entry, found: Any) -> None:
        if (end := WorkflowEnd.model_validate(found)).phase is not None:
            self._ledger.move(child, end.phase)
            self._ledger.change(child, unclean=end.unclean)

    def is_idle(self) -> bool:
        owned = self._ledger.owned(ActionEntry)
        is_undoing = any(entry.undo_state == "running" for entry in reversed(owned))
        is_asking = self._reading or self._unseen.is_asking
        return not (is_asking or is_undoing or any(map(self._agents.is_stopping, owned)))
