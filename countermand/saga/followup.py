"""The follow-up: takes over a closed run's ledger and goes on with its wind-down.

A run has one follow-up at most, and it stays open until the run is clean. So an undo never has two
owners, and the record of an unclean run outlasts Temporal's retention.
"""

import asyncio
import contextlib
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import FailureError

from countermand.model import aftermath, names, winddown
from countermand.model.entry import Entry
from countermand.model.ledger import Ledger
from countermand.model.messages import Estate, Repair, Sighting
from countermand.model.outcome import Outcome, outcome_of, unclean
from countermand.saga import metrics, payloads
from countermand.saga.engine import Engine

HORIZON = 7 * 86400.0
"""For how long unconfirmed children are asked again, unprompted."""
_LONGEST_PAUSE = 3600.0
_ROUND = 5.0
_READING = timedelta(minutes=5)


class Chase(Engine):
    def __init__(self, estate: Estate) -> None:
        super().__init__(Ledger.restore(estate.ledger), estate.grace)
        self._began = workflow.time()
        self._looking = 0
        if self.ledger.root.unclean == aftermath.UNSWEPT:
            metrics.count("orphans")
        aftermath.take_over(self.ledger, self._began + self.grace)
        for entry in filter(self.ledger.owns, self.ledger.entries.values()):
            self._outwait(entry, estate.closed_at or self._began)
        self.post(self._keep_asking)

    def _outwait(self, entry: Entry, closed_at: float) -> None:
        """An attempt that the run left in flight can no longer report, but it may still act."""
        if entry.kind == "step" and entry.live:
            self.at(closed_at + (entry.timeout or 0), partial(self.ledger.move, entry, "canceled"))
        if entry.undo_state == "running":
            owed_again = partial(self.ledger.change, entry, undo_state=None)
            self.at(closed_at + entry.undo_timeout, owed_again)

    def _keep_asking(self) -> None:
        age = workflow.time() - self._began
        if self.ask() and age < HORIZON:
            self.at(workflow.time() + min(max(age / 8, 1), _LONGEST_PAUSE), self._keep_asking)

    def ask(self) -> bool:
        """Ask once more after all that has not been seen to end. False if there is nothing."""
        faults = unclean(self.ledger, self.ledger.root)
        tasks = [e for e in faults if e.kind == "agent" and e.live and self.ledger.owns(e)]
        for entry in tasks:
            if entry.on_cancel != "cancel":
                if not entry.watched:
                    self.desk.watch(entry)
            elif entry.told and entry.overdue and not self.desk.is_stopping(entry):
                self.ledger.change(entry, stop_by=workflow.time() + _ROUND)
                self.desk.stop(entry)
        children = aftermath.unsettled_children(self.ledger)
        if children and not self._looking:
            self.look_in(children)
        return bool(tasks or children)

    def look_in(self, children: list[Entry]) -> None:
        self._looking += 1
        entries = [child.plain() for child in children]
        self.follow(
            self.control(names.LOOK_IN, entries, start_to_close_timeout=_READING), self._looked
        )

    def _looked(self, look: asyncio.Future[Any]) -> None:
        self._looking -= 1
        for sighting in map(Sighting.model_validate, look.result()):
            with self.ledger.hearing([sighting.key]):
                aftermath.learn(self.ledger, sighting)
            child = self.ledger.entries[sighting.key]
            if child.live and child.cause is not None and not child.overdue:
                self.ledger.change(child, lease=workflow.time() + winddown.LEASE)

    def is_idle(self) -> bool:
        return not self._looking and not any(
            self.desk.is_stopping(entry) or entry.undo_state == "running"
            for entry in filter(self.ledger.owns, self.ledger.entries.values())
        )


@workflow.defn(name=names.FOLLOW_UP)
class FollowUp:
    def __init__(self) -> None:
        self._chase: Chase | None = None
        self._early: list[RawValue] = []

    def ledger_so_far(self) -> Ledger | None:
        return self._chase.ledger if self._chase else None

    def outcome_so_far(self) -> Outcome | None:
        return outcome_of(self._chase.ledger) if self._chase else None

    @workflow.signal(name=names.REPORTS)
    def reports(self, reports: RawValue) -> None:
        """From our own activities, and from those of the run that learned something too late."""
        if self._chase is None:
            self._early.append(reports)
        else:
            self._chase.desk.take(reports)

    @workflow.signal(name=names.LOOK)
    def look(self) -> None:
        if self._chase and (children := aftermath.unsettled_children(self._chase.ledger)):
            self._chase.look_in(children)

    @workflow.update(name=names.REPAIR)
    async def repair(self, order: dict[str, Any]) -> None:
        await workflow.wait_condition(lambda: self._chase is not None)
        assert self._chase is not None
        aftermath.repair(self._chase.ledger, repair := Repair.model_validate(order))
        if repair.action == "retry" and not repair.keys:
            self._chase.ask()
        await self._chase.until(self._chase.is_idle)

    @repair.validator
    def check_repair(self, order: dict[str, Any]) -> None:
        Repair.model_validate(order)

    @workflow.run
    async def run(self, run: dict[str, Any]) -> dict[str, Any]:
        inherited = await workflow.execute_activity(
            names.INHERIT,
            run,
            result_type=RawValue,
            task_queue=names.control_queue(workflow.info().task_queue),
            start_to_close_timeout=_READING,
            heartbeat_timeout=timedelta(seconds=10),
            retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=1)),
        )
        estate = Estate.model_validate(payloads.unpack(inherited))
        chase = self._chase = Chase(estate)
        for reports in self._early:
            chase.desk.take(reports)
        ledger = chase.ledger
        await chase.drive(
            lambda: not unclean(ledger, ledger.root) and workflow.all_handlers_finished()
        )
        chase.flush()
        workflow.logger.info("run is clean now", extra={"fields": {"run": ledger.root.owner}})
        if estate.parent is not None:
            parent = names.follow_up_id(estate.parent.run, estate.parent.execution)
            with contextlib.suppress(FailureError):  # The parent may have no follow-up.
                await workflow.get_external_workflow_handle(parent).signal(names.LOOK)
        return outcome_of(ledger).model_dump(mode="json", exclude={"artifacts"})


@workflow.defn(name=names.SWEEP)
class Sweep:
    """Gives a follow-up to each run that closed without settling, and returns their ids."""

    @workflow.run
    async def run(self) -> list[str]:
        found = await workflow.execute_activity(
            names.FIND_ORPHANS,
            task_queue=names.control_queue(workflow.info().task_queue),
            result_type=list[str],
            start_to_close_timeout=timedelta(hours=1),
            heartbeat_timeout=timedelta(seconds=10),
            retry_policy=RetryPolicy(maximum_attempts=5),
        )
        return list(found)
