"""A handle on one run."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from temporalio.client import (
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowUpdateFailedError,
)
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from countermand.addons.stranded import client as stranded
from countermand.client import (
    artifacts,
    cancels,
    continued,
    delays,
    earlier_runs,
    event_stream,
    follow_ups,
    repairs,
)
from countermand.client.artifacts import Saved
from countermand.client.audit import Audit, audit
from countermand.client.connection import Connection
from countermand.client.read_tree import RunTree, read_tree
from countermand.client.rpc import is_gone, translated, until_closed, within
from countermand.model import names
from countermand.model.durations import Duration
from countermand.model.errors import Lost, TooLate, UnknownRun, UsageError, clip
from countermand.model.events import Event
from countermand.model.forecast import Forecast, forecast
from countermand.model.messages import CLIENT_REQUESTED, Answer, CancelRequest, Receipt
from countermand.model.outcome import Outcome, faults, outcome_of
from countermand.model.questions import addressee, choose
from countermand.model.recovery import path_at_home
from countermand.model.values import Artifact
from countermand.settings.converter import store_failure

_UNREAD = object()
_PAST_RETENTION = "its result is not known: the run has passed Temporal's retention"


class Run:
    """Made by `Client.start` and `Client.run`."""

    def __init__(self, client: Connection, id: str) -> None:
        self.id = id
        self._client = client
        self._temporal = client.temporal
        self._handle = client.temporal.get_workflow_handle(id)

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    async def cancel(
        self,
        reason: str = CLIENT_REQUESTED,
        *,
        by: str | None = None,
        note: str | None = None,
        child: str | None = None,
        before_start: bool = False,
        door: str = "client",
        stop_by: float | None = None,
    ) -> Receipt:
        """Record a cancel, of the run or of one `child`, and return without waiting for it.

        With `before_start`, an id that has not been used is taken, and a later start does no work.
        `door` is for the audit. `stop_by`, in Unix time, can shorten the grace.
        """
        request = CancelRequest.read(
            {"code": reason, "by": by, "note": note, "door": door, "stop_by": stop_by}
        )
        with translated(self._temporal, self.id):
            if child is not None:
                return await cancels.cancel_child(self._temporal, self.id, child, request)
            if before_start and await cancels.withdraw(self._client, self.id, request):
                return Receipt(answer="accepted")
            if isinstance(run := await self._find(), RunTree):
                return Receipt(answer=cancels.standing_when_settled(run.ledger))
            return await cancels.cancel(self._temporal, run, request)

    async def forecast(self, child: str | None = None) -> Forecast:
        """What a cancel would stop, undo and leave now. Nothing is sent."""
        with translated(self._temporal, self.id):
            if isinstance(run := await self._find(), RunTree):
                return Forecast(answer=cancels.standing_when_settled(run.ledger))
            ledger = (await read_tree(self._temporal, self.id)).ledger
            if child is not None:
                return forecast(ledger, *cancels.child_standing(ledger, child))
            run = await self._describe()
            answer = await cancels.standing(run)
        return Forecast(answer=answer) if run.close_time else forecast(ledger, ledger.root, answer)

    async def audit(self) -> Audit:
        """Each cancel, stop, undo and repair in the run's tree, and where the time went."""
        with translated(self._temporal, self.id):
            return await audit(self._temporal, self.id)

    async def outcome(self, timeout: Duration | None = None) -> Outcome:
        """Wait for the run to settle. A canceled or a failed run is an Outcome, not an error.

        Past `timeout` this raises TimeoutError, and the run goes on.
        """
        async with within(timeout, f"{self.id} has not settled"):
            with translated(self._temporal, self.id):
                run = await self._find()
                if not (isinstance(run, RunTree) or run.close_time or _has_outcome(run)):
                    await until_closed(self._handle)
                    run = await self._find()
                return await self._outcome_of(run)

    async def show(self) -> Outcome:
        """The Outcome so far. Once the run has settled, it includes all that was mended since."""
        with translated(self._temporal, self.id):
            return await self._outcome_of(await self._find())

    async def events(self, offset: str | None = None) -> AsyncGenerator[Event, None]:
        """All that happens in the run's tree, from its start or from after `offset`."""
        if offset == event_stream.END:
            return
        with translated(self._temporal, self.id):
            run = await self._find()
            if not isinstance(run, RunTree) and run.workflow_type != names.WITHDRAWN:
                first = await continued.earliest(self._temporal, run)
                events = event_stream.EventStream(self._temporal, offset).events(self.id, first)
                async with contextlib.aclosing(events):
                    async for event in events:
                        yield event
                run = await self._find()
            outcome = await self._outcome_of(run)
        if isinstance(run, RunTree):
            time = run.ledger.root.settled_at or 0
        else:
            time = (run.close_time or run.start_time).timestamp()
        yield Event(
            type="outcome", offset=event_stream.END, time=time, state=outcome.state, outcome=outcome
        )

    async def answer(
        self,
        value: Any,
        *,
        to: str | None = None,
        by: str | None = None,
        key: str | None = None,
        question: str | None = None,
    ) -> str:
        """Answer the open question, or the one called `to`, and give its name.

        Raises TooLate, having changed nothing, if it has been cancelled or answered already.
        An answer that is repeated with the same `key` is not taken for the next question's, and one
        that gives the `question`'s text is too late once that has been replaced by another.
        """
        late = TooLate(
            f"too late: the question is no longer open; see `countermand show {self.id}`"
        )
        with translated(self._temporal, self.id):
            run = await self._describe()
            if await cancels.standing(run) != "accepted" and not await cancels.is_committed(run):
                raise late
            ledger = (await read_tree(self._temporal, self.id)).ledger
            if (entry := addressee(ledger, to)) is None:
                raise late
            answer = Answer(
                value=choose(entry, value),
                to=path_at_home(ledger, entry),
                by=by,
                question=entry.question if question is None else question,
            )
            try:
                await self._temporal.get_workflow_handle(entry.owner).execute_update(
                    names.ANSWER, answer.plain(), id=key
                )
            except WorkflowUpdateFailedError as error:
                if isinstance(error.cause, ApplicationError) and error.cause.type == "UsageError":
                    raise UsageError(error.cause.message) from None
                raise late from None
            except RPCError as error:
                raise (late if is_gone(error) else error) from None
        return ledger.path(entry)

    async def artifacts(self) -> list[Artifact]:
        """The artifacts so far, with each reference to the store replaced by its content."""
        found = (await but_for_its_result(self.show())).artifacts
        with translated(self._temporal, self.id):
            return [await artifacts.resolve(self._temporal, artifact) for artifact in found]

    async def save_artifacts(self, folder: Path | str) -> list[Saved]:
        """Write the artifacts so far to files below `folder`, overwriting nothing."""
        found = (await but_for_its_result(self.show())).artifacts
        with translated(self._temporal, self.id):
            return await artifacts.save(self._temporal, found, Path(folder))

    async def retry(
        self, step: str | None = None, *, by: str | None = None, force: bool = False
    ) -> Outcome:
        """Run the failed undos again, or one that failed or is held, and wait for them.

        Once a newer run with the same `supersede` key has begun, this needs `force`.
        """
        with translated(self._temporal, self.id):
            await repairs.order(self._client, self.id, "retry", step, by=by, force=force)
        return await self.show()

    async def resolve(self, name: str, note: str, *, by: str | None = None) -> Outcome:
        """Record that a step or a child has been mended by hand."""
        with translated(self._temporal, self.id):
            await repairs.order(self._client, self.id, "resolve", name, by=by, note=note)
        return await self.show()

    async def wind_down(self, *, by: str | None = None) -> Outcome:
        """Stop and undo a stranded run from its ledger, with none of its delegation's code.

        Returns once the follow-up has done all that it can for now. Raises UsageError for a run
        that can still act, or has settled by itself.
        """
        with translated(self._temporal, self.id):
            run = await self._find()
            if isinstance(run, RunTree) or _has_outcome(run):
                ended = await but_for_its_result(self._outcome_of(run))
                advice = "nothing is owed" if ended.clean else "mend it with `retry` or `resolve`"
                raise UsageError(
                    f"{self.id} is not stranded: it has settled, as {ended.state}; {advice}"
                )
            await stranded.wind_down(self._temporal, self.id, by and clip(by, 100))
            await repairs.order(self._client, self.id, "retry", None, by=by)
        return await self.show()

    async def _describe(self) -> WorkflowExecutionDescription:
        return await self._handle.describe()

    async def _find(self) -> WorkflowExecutionDescription | RunTree:
        """The latest run with this id. Of one that is past retention, only the tree is left."""
        try:
            return await self._describe()
        except RPCError as error:
            if is_gone(error) and (left := await earlier_runs.latest(self._temporal, self.id)):
                return left
            raise

    async def _outcome_of(self, run: WorkflowExecutionDescription | RunTree) -> Outcome:
        if isinstance(run, RunTree):
            outcome, execution = outcome_of(run.ledger), run.execution.execution
            ids = await follow_ups.listed(self._temporal, self.id)
        else:
            ids, execution = await follow_ups.indexed(self._temporal, self.id), run.run_id
            outcome = await self._so_far(run, execution in map(follow_ups.execution_of, ids))
        earlier = await earlier_runs.in_debt(self._temporal, self.id, execution, ids)
        outcome = earlier_runs.add_to(outcome, earlier)
        if not isinstance(run, RunTree):
            if outcome.result is _UNREAD:
                rest = outcome.model_copy(update={"result": None})
                outcome.result = await self._returned(run, rest)
        elif outcome.state == "completed" and outcome.result is None:
            outcome.warnings = [*(outcome.warnings or ()), _PAST_RETENTION]
        return outcome

    async def _so_far(
        self, run: WorkflowExecutionDescription, has_follow_up: bool = False
    ) -> Outcome:
        memo = run.raw_info.memo.fields
        ended_itself = run.status in (
            WorkflowExecutionStatus.COMPLETED,
            WorkflowExecutionStatus.CANCELED,
        )
        if ended_itself and names.JOURNAL not in memo and names.OUTCOME not in memo:
            raise UnknownRun(f"{self.id} is a {run.workflow_type} workflow, and not a delegation")
        settled = await _stored_outcome(run) if _has_outcome(run) else None
        if settled is not None and settled.clean and not has_follow_up:
            return settled
        ledger = (tree := await read_tree(self._temporal, self.id, run.run_id)).ledger
        if not _has_outcome(run) and ledger.root.settled_at is not None:
            run = await self._describe()
            if _has_outcome(run):
                return await self._so_far(run)
        outcome = outcome_of(ledger)
        if not outcome.settled and (held_up := await delays.in_tree(self._temporal, tree, run)):
            outcome.warnings = [*(outcome.warnings or ()), *held_up]
        if settled is not None:
            outcome.result, outcome.timing = settled.result, settled.timing
            outcome.artifacts = artifacts.keep_references(outcome.artifacts, settled.artifacts)
        elif _has_outcome(run) and outcome.state == "completed":
            outcome.result = _UNREAD
        return outcome

    async def _returned(self, run: WorkflowExecutionDescription, rest: Outcome) -> Any:
        """The workflow's own result, which is kept apart from the Outcome."""
        try:
            handle = self._temporal.get_workflow_handle(self.id, run_id=run.run_id)
            return to_jsonable_python(await handle.result(follow_runs=False))
        except Exception as error:
            if isinstance(lost := store_failure(error), Lost):
                raise ResultLost(rest, lost) from None
            raise


class ResultLost(Lost):
    """An Outcome with no result would read as that of a run which returned None."""

    def __init__(self, rest: Outcome, cause: Lost) -> None:
        unclean = ", ".join(f"{path} is {fault}" for path, fault in faults(rest))
        verdict = "is clean" if rest.clean else f"is not clean ({clip(unclean, 500)})"
        super().__init__(f"{rest.id} completed and {verdict}, but its result is lost: {cause}")
        self.rest = rest


async def but_for_its_result(reading: Awaitable[Outcome]) -> Outcome:
    """For a caller that has no use for the result."""
    try:
        return await reading
    except ResultLost as lost:
        return lost.rest


async def _stored_outcome(run: WorkflowExecutionDescription) -> Outcome | None:
    """None if the store has lost it. The run's history says the same."""
    try:
        return Outcome.model_validate(await run.memo_value(names.OUTCOME))
    except Exception as error:
        if isinstance(store_failure(error), Lost):
            return None
        raise


def _has_outcome(run: WorkflowExecutionDescription) -> bool:
    return names.OUTCOME in run.raw_info.memo.fields
