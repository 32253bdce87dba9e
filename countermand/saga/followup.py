"""The follow-up: takes over a closed run's ledger and goes on with its wind-down.

A run has one follow-up at most, and it stays open until the run is clean. So an undo never has two
owners, and the record of an unclean run outlasts Temporal's retention.
"""

import contextlib
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import FailureError

from countermand.model import aftermath, names
from countermand.model.ledger import Ledger
from countermand.model.messages import Estate, Repair
from countermand.model.outcome import Outcome, outcome_of, unclean
from countermand.saga import legacy, metrics, payloads
from countermand.saga.engine import Engine
from countermand.saga.recovery import READING, Recovery


class Chase(Engine):
    def __init__(self, estate: Estate) -> None:
        super().__init__(Ledger.restore(estate.ledger), estate.grace)
        if self.ledger.root.unclean == aftermath.UNSWEPT:
            metrics.count("orphans")
        now = workflow.time()
        aftermath.take_over(self.ledger, now + self.grace)
        self.recovery = Recovery(self, self.ledger.entries.values(), estate.closed_at or now)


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
        if self._chase:
            self._chase.recovery.look_in()

    @workflow.update(name=names.REPAIR)
    async def repair(self, order: dict[str, Any]) -> None:
        await workflow.wait_condition(lambda: self._chase is not None)
        assert self._chase is not None
        aftermath.repair(self._chase.ledger, repair := Repair.model_validate(order))
        if repair.action == "retry" and not repair.keys:
            self._chase.recovery.ask()
        await self._chase.until(self._chase.recovery.is_idle)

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
            start_to_close_timeout=READING,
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
            parent = legacy.follow_up_id(estate.parent.run, estate.parent.execution)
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
