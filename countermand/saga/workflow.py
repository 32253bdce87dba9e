"""The workflow behind every delegation: it takes messages, runs the code, and settles."""

import asyncio
import contextlib
from collections.abc import Coroutine, Sequence
from datetime import timedelta
from itertools import filterfalse
from typing import Any, ClassVar

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError

from countermand.model import limits, names, questions
from countermand.model.conversation.record import is_record
from countermand.model.effect_calls import EffectCall, standing
from countermand.model.entry import ActionEntry, Askable
from countermand.model.errors import UsageError, describe
from countermand.model.ledger import Ledger, Snapshot
from countermand.model.messages import (
    Answer,
    CancelRequest,
    Claim,
    Execution,
    Notice,
)
from countermand.model.outcome import Outcome, outcome_of, unclean
from countermand.model.values import Part, portable
from countermand.saga import continuation, legacy, metrics, payloads, priorities
from countermand.saga.api import Saga
from countermand.saga.delegation import Delegation
from countermand.saga.effect_calls import EffectCalls
from countermand.saga.run import RunHooks, RunState, StartFollowUp
from countermand.saga.scheduler import has_closed
from countermand.saga.scopes import in_library
from countermand.saga.work import question
from countermand.saga.work.branch import run_code

_PARENT_PATIENCE = 5.0


class DelegationWorkflow:
    """Each delegation is a subclass of this, with a `run` that calls `execute`."""

    delegation: ClassVar[Delegation[Any, Any] | None] = None
    hooks: ClassVar[Sequence[type[RunHooks]]] = ()
    """Those of the add-ons. The plugin sets them."""

    def __init__(self) -> None:
        self._run = RunState(self.delegation, self.hooks)
        self._effect_calls = EffectCalls(self._run)
        self._goes = 0
        self._result = payloads.NOTHING
        self._json: Any = None
        self._outcome: Outcome | None = None

    @property
    def run_state(self) -> RunState:
        return self._run

    def ledger_so_far(self) -> Ledger:
        return self._run.ledger

    def outcome_so_far(self) -> Outcome:
        return self._outcome or outcome_of(self._run.ledger)

    # Messages. They take raw values, because Temporal drops a signal that fails to decode.

    @workflow.signal(name=names.CANCEL)
    @payloads.tolerant
    def cancel(self, request: RawValue = payloads.NOTHING, *_: RawValue) -> None:
        self._run.limits.signals += 1
        value = None
        with contextlib.suppress(Exception):
            value = payloads.unpack(request) if isinstance(request, RawValue) else request
        self._run.request(CancelRequest.read(value))

    @workflow.signal(name=names.REPORTS)
    def reports(self, reports: RawValue) -> None:
        self._run.limits.signals += 1
        self._run.agents.take(reports)

    @workflow.signal(name=names.EFFECT)
    def effect(self, raw: RawValue) -> None:
        self._run.limits.signals += 1
        self._effect_calls.take(EffectCall.model_validate(payloads.unpack(raw)))

    @workflow.query(name=names.EFFECT_STANDING)
    def effect_standing(self, call: dict[str, Any]) -> dict[str, Any]:
        return standing(self._run.ledger, EffectCall.model_validate(call)).plain()

    @workflow.signal(name=names.NOTICE)
    def notice(self, raw: RawValue) -> None:
        self._run.limits.signals += 1
        self._run.take_notice(Notice.model_validate(payloads.unpack(raw)))

    @workflow.signal(name=names.TIPS)
    def tips(self, raw: RawValue) -> None:
        self._run.limits.signals += 1
        self._run.tips.take(payloads.unpack(raw))

    @workflow.signal(name=names.GO)
    def go(self) -> None:
        self._goes += 1
        self._run.scheduler.wake()

    @workflow.update(name=names.ANSWER)
    def answer(self, raw: RawValue) -> str:
        entry, answer = self._read_answer(raw)
        self._run.limits.updates += 1
        question.deliver(self._run, entry, answer)
        self._run.flush_answer()
        return self._run.ledger.path(entry)

    @answer.validator
    def check_answer(self, raw: RawValue) -> None:
        self._read_answer(raw, is_new=True)

    def _read_answer(
        self, raw: RawValue, is_new: bool = False
    ) -> tuple[Askable, questions.RecordedAnswer]:
        """The user's types check only a new answer, for a replay must take what was taken."""
        run = self._run
        try:
            answer = Answer.model_validate(portable(payloads.unpack(raw)))
            entry = questions.addressee(run.ledger, answer.to)
            cancelled = workflow.cancellation_reason() is not None and run.root.committed is None
            stale = entry is not None and answer.question not in (None, entry.question)
            if entry is None or stale or cancelled or not run.ledger.owns(entry):
                raise ApplicationError("the question is no longer open", type=names.TOO_LATE)
            taken = questions.read(entry, answer.value, answer.by)
            if is_new and (check := run.answer_checks.get(entry.key)):
                check(taken)
            if answer.dry_run:
                raise ApplicationError("the answer would be taken", type=names.WOULD_FIT)
        except (UsageError, ValueError) as error:
            raise ApplicationError(describe(error), type=UsageError.__name__) from None
        return entry, taken

    # The run.

    async def execute(self, arguments: tuple[RawValue, ...]) -> RawValue:
        run, root = self._run, self._run.root
        in_library.set(True)
        run.visibility.begin()
        for each in run.hooks:
            each.begin()
        if run.before is not None:
            carried = payloads.unpack(arguments[0])
            run.take_ledger(Snapshot.model_validate(carried["ledger"]))
            arguments = (payloads.pack(carried.get("input")),)
        if root.live:
            run_code(run, root, lambda: self._body(arguments), self._ended)
        await run.loop.drive(lambda: run.is_over() or run.is_to_continue())
        if not run.is_over():
            run.loop.flush()
            continuation.go_on(run.ledger, run.next_start or {}, run.scopes.count, run.upgrades)
        await self._settle()
        if root.verdict == "canceled":
            raise asyncio.CancelledError
        if root.verdict == "failed":
            raise ApplicationError(
                root.error or "", type=names.DELEGATION_FAILED, non_retryable=True
            )
        return self._result

    async def _body(self, arguments: tuple[RawValue, ...]) -> None:
        run, delegation = self._run, self.delegation
        # One turn of the loop first: the run may have been cancelled, or be past its deadline.
        await run.scheduler.until(lambda: True)
        await run.enter()
        if delegation is None:
            raise UsageError(
                unknown_delegation(workflow.info().workflow_type, run.scheduler.task_queue)
            )
        if run.bad_options is not None:
            raise UsageError(run.bad_options)
        values = delegation.read_input(arguments)
        if run.before is None:
            for each in run.hooks:
                await each.before_code()
            await self._await_turn()
        result = await delegation.function(Saga(run), *values)
        await run.before_end()
        try:
            self._result = payloads.pack(result)
            self._json = payloads.as_json(self._result)
        except Exception as error:
            raise UsageError(f"its result is not JSON: {describe(error)}") from None

    async def _await_turn(self) -> None:
        """Wait for the parent's word, and for the run that this one supersedes to close."""
        run, info = self._run, workflow.info()
        needed = int(bool(run.link and run.link.gated))
        if run.options.supersede is not None and run.root.reason is None:
            await run.scheduler.until(lambda: self._goes >= needed)
            needed += 1
            claim = Claim(
                run=info.workflow_id,
                started=info.workflow_start_time.timestamp(),
                delegation=info.workflow_type,
                principal=run.options.principal,
                key=run.options.supersede,
                task_queue=info.task_queue,
                execution=info.first_execution_run_id,
            )
            run.scheduler.follow(run.scheduler.control(names.FILE_CLAIM, claim.plain()))
        await run.scheduler.until(lambda: self._goes >= needed)
        await run.enter()

    def _ended(self, error: BaseException | None) -> None:
        run, root = self._run, self._run.root
        if root.phase == "failed":
            run.fail(root.error or "")
        elif root.verdict is None:
            run.ledger.change(root, verdict="completed")

    async def _settle(self) -> None:
        """Publish the Outcome."""
        run, root = self._run, self._run.root
        run.scopes.list_unused()
        if root.verdict == "canceled" and workflow.cancellation_reason() is None:
            run.loop.flush()
            await self._shielded(self._get_cancelled())
        await self._shielded(run.scheduler.last_activities())
        snapshot = await self._last_snapshot()
        final = Ledger.restore(snapshot)
        if unclean(final, final.root):
            start: StartFollowUp = _start_follow_up
            for each in run.hooks:
                start = each.around_follow_up(start)
            await self._shielded(start(workflow.info().run_id))
        settled = {"settled_at": workflow.time()}
        snapshot.entries[0] = root.model_copy(update=settled)
        memo = {}
        if run.parent_link is not None and root.verdict == "canceled":
            memo[names.LEDGER] = run.parent_link.last_notice(snapshot).plain()
        elif run.parent_link is not None:
            await self._shielded(run.parent_link.send(run.parent_link.last_notice(snapshot)))
        run.notice_native_cancel()
        run.ledger.change(root, **settled)
        result = self._json if root.verdict == "completed" else None
        snapshot.entries[0] = root.model_copy(update={"result": result})
        final = Ledger.restore(snapshot)
        outcome = self._outcome = outcome_of(final)
        outcome.warnings = [
            *(outcome.warnings or ()),
            *run.scheduler.recorded.warnings(final),
        ] or None
        outcome.timing.missed = metrics.missed(outcome.timing) or None
        metrics.settled(final, bool(outcome.clean), run.link is None, run.agents.spent_when_told)
        run.loop.flush({**memo, names.OUTCOME: outcome.model_dump(mode="json")})

    async def _last_snapshot(self) -> Snapshot:
        """What the Outcome will say. Of news that comes as it is stowed, only the bad counts."""
        run = self._run
        await run.loop.drive(run.is_over)
        snapshot = run.ledger.snapshot()
        await self._shielded(store_part(run, snapshot))
        await run.loop.drive(run.is_over)
        for entry in snapshot.entries:
            now = run.ledger.entries[entry.key]
            entry.unclean = now.unclean or entry.unclean
            if (
                isinstance(entry, ActionEntry)
                and isinstance(now, ActionEntry)
                and now.is_overrunning
            ):
                entry.overruns = now.overruns
        return snapshot

    async def _get_cancelled(self) -> None:
        """Temporal closes a workflow as Canceled only if it was asked to, from outside."""
        run = self._run

        def was_asked() -> bool:
            return workflow.cancellation_reason() is not None

        if run.awaits_parent:
            # A parent that has yet to hear of the cancel would take our closing for a failure.
            orphaned = run.scheduler.follow(self._until_parent_closes())
            await workflow.wait_condition(
                lambda: was_asked() or orphaned.done() or not run.awaits_parent
            )
        if not was_asked():
            assert run.root.reason is not None
            run.scheduler.follow(run.scheduler.control(names.CANCEL_SELF, run.root.reason.code))
            await workflow.wait_condition(was_asked)

    async def _until_parent_closes(self) -> None:
        """Its cancel would never come to a run that was reset to before it."""
        parent = workflow.info().parent
        assert parent is not None
        await asyncio.sleep(_PARENT_PATIENCE)
        await has_closed(parent.workflow_id, self._run.scheduler.task_queue, wait=True)

    async def _shielded(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._run.scheduler.follow(work)
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await workflow.wait_condition(task.done)
        task.result()


async def _start_follow_up(execution: str) -> None:
    id = workflow.info().workflow_id
    with contextlib.suppress(WorkflowAlreadyStartedError):
        await workflow.start_child_workflow(
            names.FOLLOW_UP,
            Execution(run=id, execution=execution).plain(),
            id=legacy.follow_up_id(id, execution),
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            static_summary="what the wind-down could not finish",
            priority=priorities.URGENT,
        )


def current_saga() -> Saga:
    """The Saga of the delegation whose code is running, for a tool that was not given it."""
    instance = workflow.instance() if workflow.in_workflow() else None
    if not isinstance(instance, DelegationWorkflow):
        raise UsageError(
            "current_saga() is for a delegation's own code; in an activity, use current_step()"
        )
    return Saga(instance.run_state)


async def store_part(run: RunState, snapshot: Snapshot) -> None:
    """Move large parts to the store, and leave references in their place."""
    for chunks in snapshot.output.values():
        for chunk in filterfalse(is_record, chunks):
            for index, part in enumerate(chunk.parts):
                if part.weight() > limits.INLINE_BYTES:
                    stowed = await run.scheduler.control(
                        names.STOW, part.plain(), start_to_close_timeout=timedelta(minutes=2)
                    )
                    chunk.parts[index] = Part.model_validate(stowed)


def unknown_delegation(name: str, task_queue: str) -> str:
    return (
        f"the workers on the task queue {task_queue!r} have no delegation called {name!r}; "
        "check the name, or give its module to `countermand worker`"
    )
