"""The follow-up: takes over a closed run's ledger and goes on with its wind-down.

It stays open until the run is clean, so the record of an unclean run outlasts Temporal's retention.
It also carries out `undo` and `resume`. A run has one follow-up at most, and so has a follow-up
that has finished, for each id is made from the execution before. So no undo has two owners.
"""

import contextlib
from datetime import timedelta
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import FailureError

from countermand.model import decisions, journal, names, recovery
from countermand.model.effect_calls import EffectCall, take_end
from countermand.model.entry import ActionEntry, only
from countermand.model.errors import UsageError
from countermand.model.ledger import Ledger
from countermand.model.messages import Handover, Order, Repair
from countermand.model.outcome import Outcome, is_clean, outcome_of, unclean
from countermand.saga import continuation, legacy, metrics, payloads
from countermand.saga.loop import Loop
from countermand.saga.recovery import HORIZON, READING, Recovery, pause_at
from countermand.saga.scheduler import Scheduler
from countermand.saga.sends import AgentDispatch
from countermand.saga.versioning import service_workflow


class FollowUpState:
    def __init__(self, handover: Handover) -> None:
        self.ledger = Ledger.restore(handover.ledger)
        self.scheduler = Scheduler(self.ledger, handover.grace)
        self.agents = AgentDispatch(self.scheduler)
        self.loop = Loop(self.scheduler, self.agents)
        if self.ledger.root.unclean == recovery.UNSWEPT:
            metrics.count("orphans")
        now = workflow.time()
        recovery.take_over(self.ledger, now + handover.grace)
        self.closed_at = handover.closed_at or now
        self.recovery = Recovery(self.loop, self.ledger.entries.values(), self.closed_at)
        self.orders: list[Order] = []
        self._is_retry_due = False
        self.scheduler.on_failed_undo = self._retry_later
        if any(entry.undo_retry for entry in only(ActionEntry, self.ledger.entries.values())):
            self._retry_later()

    def _retry_later(self) -> None:
        now = workflow.time()
        if not self._is_retry_due and (age := now - self.closed_at) < HORIZON:
            self._is_retry_due = True
            self.scheduler.at(now + pause_at(age), self._retry)

    def _retry(self) -> None:
        self._is_retry_due = False
        for entry in self.ledger.owned(ActionEntry):
            if not entry.undo_retry or entry.undo_state != "failed" or entry.resolved is not None:
                continue
            if entry.is_overrunning:
                self._retry_later()
            else:
                self.ledger.change(entry, undo_state=None)

    async def obey(self, order: Order) -> None:
        """One at a time. The sender finds a refusal for itself, by the same check."""
        ledger, root = self.ledger, self.ledger.root
        self.orders.append(order)
        await self.scheduler.until(lambda: self.orders[0] is order and self._is_between_orders())
        with contextlib.suppress(UsageError):
            decisions.check(ledger, order)
            if order.new_run is None:
                self.closed_at = workflow.time()
                decisions.undo(ledger, order, self.closed_at)
            else:
                # It is in history before the new run is, so no effect can come to have two owners.
                ledger.change(root, resumed_by=root.resumed_by or order.new_run.id)
                order.new_run.id = str(root.resumed_by)
                await self._start_resumed(order)
        self.orders.pop(0)
        self.scheduler.wake()

    def _is_between_orders(self) -> bool:
        return not self.ledger.unwinding or self.loop.needs_new_history()

    async def _start_resumed(self, order: Order) -> None:
        root = self.ledger.root
        start = self.scheduler.control(
            names.START_RESUMED, root.plain(), order.plain(), start_to_close_timeout=READING
        )
        if refusal := await start:
            self.ledger.change(root, resumed_by=None)
            journal.warn(self.ledger, f"it was not resumed: {refusal}")
        elif not any(each.verb == "resume" for each in root.decisions):
            decisions.note(self.ledger, order.decision.model_copy(update={"time": workflow.time()}))

    async def make_way(self, newer: str) -> None:
        """Do what can be done now, and return once no undo can land without a person's word."""
        ledger = self.ledger
        await self.scheduler.until(lambda: not ledger.unwinding)
        recovery.supersede(ledger, newer)
        await self.scheduler.until(lambda: not recovery.is_undoing(ledger))

    async def carry_out(self, repair: Repair) -> None:
        """A try of our own that is under way may have begun before the operator's mend."""
        named = [entry for key in repair.keys if (entry := self.ledger.get(ActionEntry, key))]

        def is_trying() -> bool:
            return any(entry.undo_retry and entry.undo_state == "running" for entry in named)

        if is_trying():
            await self.scheduler.until(lambda: not is_trying())
        recovery.repair(self.ledger, repair)
        if repair.action == "retry" and not repair.keys:
            self.recovery.ask()
        await self.scheduler.until(self.recovery.is_idle)


@service_workflow(names.FOLLOW_UP)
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
            self._state.recovery.mind_overruns()

    @workflow.signal(name=names.EFFECT, unfinished_policy=workflow.HandlerUnfinishedPolicy.ABANDON)
    async def effect(self, call: dict[str, Any]) -> None:
        """The end of a call that was under way as the run closed."""
        await workflow.wait_condition(lambda: self._state is not None)
        assert self._state is not None
        ledger, ended = self._state.ledger, EffectCall.model_validate(call)
        take_end(ledger, ended)
        if (entry := ledger.entries.get(ended.key or "")) is not None:
            self._state.recovery.undo_if_failed(entry)

    @workflow.signal(name=names.ORDER)
    async def order(self, order: dict[str, Any]) -> None:
        """A signal, so that it is durable with no worker up."""
        await workflow.wait_condition(lambda: self._state is not None)
        assert self._state is not None
        with contextlib.suppress(ValidationError):
            await self._state.obey(Order.model_validate(order))

    @workflow.update(name=names.UNTIL_IDLE)
    async def until_idle(self) -> None:
        await workflow.wait_condition(lambda: self._state is not None)
        state = self._state
        assert state is not None
        await state.scheduler.until(lambda: not state.orders and state.recovery.is_idle())

    @workflow.signal(name=names.LOOK)
    def look(self) -> None:
        if self._state:
            self._state.recovery.read_children()

    @workflow.update(name=names.REPAIR)
    async def repair(self, order: dict[str, Any]) -> None:
        await workflow.wait_condition(lambda: self._state is not None)
        assert self._state is not None
        await self._state.carry_out(Repair.model_validate(order))

    @repair.validator
    def check_repair(self, order: dict[str, Any]) -> None:
        Repair.model_validate(order)

    @workflow.update(name=names.SUPERSEDED)
    async def superseded(self, newer: str) -> None:
        await workflow.wait_condition(lambda: self._state is not None)
        assert self._state is not None
        await self._state.make_way(newer)

    @workflow.run
    async def run(self, given: dict[str, Any]) -> dict[str, Any]:
        """`given` names the run. After continuing as new, it is a Handover."""
        handover = Handover.model_validate(given if "ledger" in given else await _inherit(given))
        state = self._state = FollowUpState(handover)
        for reports in self._early:
            state.agents.take(reports)
        ledger = state.ledger
        await self._drive(state)
        if unclean(ledger, ledger.root):
            handover.closed_at = state.closed_at
            rest = handover.model_dump(mode="json", exclude={"ledger"})
            continuation.go_on(ledger, rest)
        workflow.logger.info("run is clean now", extra={"fields": {"run": ledger.root.owner}})
        if handover.parent is not None:
            parent = legacy.follow_up_id(handover.parent.run, handover.parent.execution)
            with contextlib.suppress(FailureError):  # The parent may have no follow-up.
                await workflow.get_external_workflow_handle(parent).signal(names.LOOK)
        return outcome_of(ledger).model_dump(mode="json", exclude={"artifacts"})

    async def _drive(self, state: FollowUpState) -> None:
        def is_done() -> bool:
            return workflow.all_handlers_finished() and (
                state.loop.needs_new_history() or is_clean(state.ledger, state.ledger.root)
            )

        await state.loop.drive(is_done)
        state.loop.flush()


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


@service_workflow(names.SWEEP)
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
