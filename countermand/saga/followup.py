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

from countermand.model import names, recovery
from countermand.model.ledger import Ledger
from countermand.model.messages import Handover, Repair
from countermand.model.outcome import Outcome, outcome_of, unclean
from countermand.saga import continuation, legacy, metrics, payloads
from countermand.saga.loop import Loop
from countermand.saga.recovery import READING, Recovery


class FollowUpState(Loop):
    def __init__(self, handover: Handover) -> None:
        super().__init__(Ledger.restore(handover.ledger), handover.grace)
        if self.ledger.root.unclean == recovery.UNSWEPT:
            metrics.count("orphans")
        now = workflow.time()
        recovery.take_over(self.ledger, now + self.grace)
        self.recovery = Recovery(self, self.ledger.entries.values(), handover.closed_at or now)


@workflow.defn(name=names.FOLLOW_UP)
class FollowUp:
    def __init__(self) -> None:
        self._state: FollowUpState | None = None
        self._early: list[RawValue] = []

    def ledger_so_far(self) -> Ledger | None:
        return self._state.ledger if self._state else None

    def outcome_so_far(self) -> Outcome | None:
        return outcome_of(self._state.ledger) if self._state else None

    @workflow.signal(name=names.REPORTS)
    def reports(self, reports: RawValue) -> None:
        """From our own activities, and from those of the run that learned something too late."""
        if self._state is None:
            self._early.append(reports)
        else:
            self._state.agents.take(reports)

    @workflow.signal(name=names.LOOK)
    def look(self) -> None:
        if self._state:
            self._state.recovery.read_children()

    @workflow.update(name=names.REPAIR)
    async def repair(self, order: dict[str, Any]) -> None:
        await workflow.wait_condition(lambda: self._state is not None)
        assert self._state is not None
        recovery.repair(self._state.ledger, repair := Repair.model_validate(order))
        if repair.action == "retry" and not repair.keys:
            self._state.recovery.ask()
        await self._state.until(self._state.recovery.is_idle)

    @repair.validator
    def check_repair(self, order: dict[str, Any]) -> None:
        Repair.model_validate(order)

    @workflow.run
    async def run(self, given: dict[str, Any]) -> dict[str, Any]:
        """`given` names the run. After continuing as new, it is a Handover."""
        handover = Handover.model_validate(given if "ledger" in given else await _inherit(given))
        state = self._state = FollowUpState(handover)
        for reports in self._early:
            state.agents.take(reports)
        ledger = state.ledger
        await state.drive(
            lambda: (
                (state.needs_new_history() or not unclean(ledger, ledger.root))
                and workflow.all_handlers_finished()
            )
        )
        state.flush()
        if unclean(ledger, ledger.root):
            rest = handover.model_dump(mode="json", exclude={"ledger"})
            continuation.go_on(ledger, rest)
        workflow.logger.info("run is clean now", extra={"fields": {"run": ledger.root.owner}})
        if handover.parent is not None:
            parent = legacy.follow_up_id(handover.parent.run, handover.parent.execution)
            with contextlib.suppress(FailureError):  # The parent may have no follow-up.
                await workflow.get_external_workflow_handle(parent).signal(names.LOOK)
        return outcome_of(ledger).model_dump(mode="json", exclude={"artifacts"})


async def _inherit(run: dict[str, Any]) -> Any:
    inherited = await workflow.execute_activity(
        names.INHERIT,
        run,
        result_type=RawValue,
        task_queue=names.control_queue(workflow.info().task_queue),
        start_to_close_timeout=READING,
        heartbeat_timeout=timedelta(seconds=10),
        retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=1)),
    )
    return payloads.unpack(inherited)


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
