"""A handle on one run."""

import contextlib
import json
from collections.abc import AsyncGenerator, Collection
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, Literal

from temporalio.client import (
    WorkflowExecutionDescription,
    WorkflowUpdateFailedError,
)
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from countermand.client import answers, cancels
from countermand.client.connection import Connection
from countermand.client.history import artifacts, event_stream, executions, outcomes
from countermand.client.history.artifacts import Saved
from countermand.client.history.audit import Audit, audit
from countermand.client.history.outcomes import but_for_its_result
from countermand.client.history.tree import RunTree, read_tree
from countermand.client.repairs import decisions, orders
from countermand.client.rpc import check_id, is_gone, translated, until_closed, within
from countermand.model import names
from countermand.model.conversation.messages import messages_of
from countermand.model.conversation.record import loops_in
from countermand.model.decisions import find_all
from countermand.model.errors import Lost, TooLate, UsageError, clip
from countermand.model.inputs.durations import Duration
from countermand.model.messages import (
    CLIENT_REQUESTED,
    Answer,
    CancelRequest,
    Order,
    Receipt,
    Standing,
)
from countermand.model.outcome import Outcome
from countermand.model.questions import addressee, read
from countermand.model.recovery import path_at_home
from countermand.model.values import Artifact, Budget, Decision, Keep
from countermand.model.views.events import Event
from countermand.model.views.forecast import Forecast, forecast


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
        keep: bool | Collection[str] = False,
        before_start: bool = False,
        door: str = "client",
        stop_by: float | None = None,
    ) -> Receipt:
        """Record a cancel, of the run or of one `child`, and return without waiting for it.

        The work that `keep` names, or with True all work, is not undone if it completes.
        With `before_start`, an id that has not been used is taken, and a later start does no work.
        `door` tells the audit how the cancel came. `stop_by`, in Unix time, can shorten the grace.
        """
        request = CancelRequest.read(
            {"code": reason, "by": by, "note": note, "door": door, "stop_by": stop_by}
        )
        with translated(self._temporal, self.id):
            request.keep = await self._checked_keep(keep, child)
            if child is not None:
                return Receipt(answer=await self._cancel_child(child, request))
            if before_start and await cancels.withdraw(self._client, self.id, request):
                return Receipt(answer="accepted")
            if isinstance(run := await self._find(), RunTree):
                return Receipt(answer=cancels.standing_when_settled(run.ledger))
            return Receipt(answer=await self._cancel(run, request))

    async def _cancel(self, run: WorkflowExecutionDescription, request: CancelRequest) -> Standing:
        """Send our signal, which records every repeat, and Temporal's cancel, which others see."""
        answer = await cancels.standing(run)
        if run.close_time is not None:
            return answer
        request.in_feed = answer == "accepted" and not request.keep
        native = partial(self._handle.cancel, reason=json.dumps(request.plain()))
        try:
            await self._handle.signal(names.CANCEL, request.plain())
        except RPCError as error:
            if is_gone(error):
                closed_as = await cancels.standing(await self._handle.describe())
                return answer if closed_as == "already-canceling" else closed_as
            await native()  # Either one is enough, and a run takes only so many signals.
        if answer == "accepted":
            for each in self._client.hooks if request.in_feed else ():
                await each.announce(self._temporal, run, request)
            with contextlib.suppress(RPCError):
                await native()
        for each in self._client.hooks:
            await each.after_cancel(self._temporal, run, request)
        return answer

    async def _cancel_child(self, path: str, request: CancelRequest) -> Standing:
        ledger = (await read_tree(self._temporal, self.id)).ledger
        child, answer = cancels.child_standing(ledger, path)
        request = request.model_copy(update={"child": path_at_home(ledger, child)})
        owner = self._temporal.get_workflow_handle(child.owner)
        try:
            await owner.signal(names.CANCEL, request.plain())
            run = await owner.describe()
        except RPCError as error:
            if not is_gone(error):
                raise
            return "too-late" if answer == "accepted" else answer
        for each in self._client.hooks:
            await each.after_cancel(self._temporal, run, request)
        return answer

    async def _checked_keep(self, keep: bool | Collection[str], child: str | None) -> Keep:
        """With each path from the child, if the cancel is of one."""
        if isinstance(keep, bool) or not keep:
            return bool(keep)
        paths = _names([keep] if isinstance(keep, str) else keep)
        find_all((await read_tree(self._temporal, self.id)).ledger, paths)
        if child is None:
            return paths
        if outside := [path for path in paths if not f"{path}/".startswith(f"{child}/")]:
            raise UsageError(f"{outside[0]} is not part of {child}, so this cancel leaves it alone")
        return child in paths or [path.removeprefix(f"{child}/") for path in paths]

    async def forecast(
        self, child: str | None = None, *, keep: bool | Collection[str] = False
    ) -> Forecast:
        """What a cancel would stop, undo and leave now. Nothing is sent."""
        with translated(self._temporal, self.id):
            if isinstance(run := await self._find(), RunTree):
                return Forecast(answer=cancels.standing_when_settled(run.ledger))
            ledger = (await read_tree(self._temporal, self.id)).ledger
            kept = await self._checked_keep(keep, child)
            if child is not None:
                return forecast(ledger, *cancels.child_standing(ledger, child), kept)
            run = await self._handle.describe()
            answer = await cancels.standing(run)
        if run.close_time:
            return Forecast(answer=answer)
        return forecast(
            ledger, ledger.root, answer, kept or CLIENT_REQUESTED in ledger.root.keep_on
        )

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
                if not (isinstance(run, RunTree) or run.close_time or outcomes.is_stored(run)):
                    await until_closed(self._handle)
                    run = await self._find()
                return await self._read(run)

    async def show(self) -> Outcome:
        """The Outcome so far. Once the run has settled, it includes all that was mended since."""
        with translated(self._temporal, self.id):
            return await self._read(await self._find())

    async def _read(self, run: WorkflowExecutionDescription | RunTree) -> Outcome:
        outcome = await outcomes.read(self._temporal, run)
        if not isinstance(run, RunTree):
            for each in self._client.hooks:
                await each.complete(self._temporal, run, outcome)
        return outcome

    async def conversation(self) -> list[Any]:
        """The messages up to this run's end, as its framework writes them in JSON.

        A provider accepts them, and they say which calls were undone, never ran or are unknown.
        """
        with translated(self._temporal, self.id):
            run = await self._handle.describe()
            for each in self._client.hooks:
                if (found := await each.messages(self._temporal, run)) is not None:
                    return found
            tree = await read_tree(self._temporal, self.id)
            if tree.outage is not None or tree.history.has_lost:
                raise tree.outage or Lost(f"the store has lost part of {self.id}")
            if not (loops := loops_in(tree.ledger, tree.ledger.root)):
                raise UsageError(f"{self.id} has run no model's loop, and is in no conversation")
        return messages_of(tree.ledger, tree.ledger.root, loops[-1:], others=loops[:-1])

    async def events(self, offset: str | None = None) -> AsyncGenerator[Event, None]:
        """All that happens in the run's tree, from its start or from after `offset`."""
        if offset == event_stream.END:
            return
        with translated(self._temporal, self.id):
            run = await self._find()
            if not isinstance(run, RunTree) and run.workflow_type != names.WITHDRAWN:
                first = await executions.earliest(self._temporal, run)
                events = event_stream.EventStream(self._temporal, offset).events(self.id, first)
                async with contextlib.aclosing(events):
                    async for event in events:
                        yield event
                run = await self._find()
            outcome = await outcomes.read(self._temporal, run)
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
        dry_run: bool = False,
    ) -> str:
        """Answer the open question, or the one called `to`, and give its name.

        An approval takes "yes", "no", `{"answer": "no", "note": ...}`, or changed arguments.
        Raises UsageError if the answer does not fit, and the question stays open.
        Raises TooLate, having changed nothing, if it has been cancelled or answered already.
        An answer that is repeated with the same `key` is not taken for the next question's, and one
        that gives the `question`'s text is too late once that has been replaced by another.
        With `dry_run` it is only checked.
        """
        late = TooLate(
            f"too late: the question is no longer open; see `countermand show {self.id}`"
        )
        with translated(self._temporal, self.id):
            run = await self._handle.describe()
            if await cancels.standing(run) != "accepted" and not await cancels.is_committed(run):
                raise late
            ledger = (await read_tree(self._temporal, self.id)).ledger
            if (entry := addressee(ledger, to)) is None:
                raise late
            if entry.answer_schema is not None:
                value = answers.as_json(value)
            taken = read(entry, value)
            if taken.changes and entry.answer_schema is not None:
                answers.check_changes(entry.tool or "", entry.answer_schema, taken.changes)
            answer = Answer(
                value=value if taken.changes or taken.note else taken.value,
                to=path_at_home(ledger, entry),
                by=by,
                question=entry.question if question is None else question,
                dry_run=dry_run,
            )
            try:
                await self._temporal.get_workflow_handle(entry.owner).execute_update(
                    names.ANSWER, answer.plain(), id=None if dry_run else key
                )
            except WorkflowUpdateFailedError as error:
                if isinstance(error.cause, ApplicationError) and error.cause.type == "UsageError":
                    raise UsageError(error.cause.message) from None
                if getattr(error.cause, "type", None) != names.WOULD_FIT:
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

    async def undo(self, *names: str, by: str | None = None, force: bool = False) -> Outcome:
        """Undo what still stands of a settled run, or of the named work, and wait for that.

        The Outcome's `warnings` name what cannot be undone. A run that has a `supersede` key
        needs `force`.

        The work of a child delegation that has committed, or that completed with `adopt=False`,
        stands. A tool that declares nothing turns `unknown`.
        """
        with translated(self._temporal, self.id):
            await decisions.undo(self._client, self.id, _order("undo", by, force, names), False)
        return await but_for_its_result(self.show())

    async def forecast_undo(self, *names: str, force: bool = False) -> Forecast:
        """What `undo` would undo, keep and leave. It raises where that would."""
        with translated(self._temporal, self.id):
            order = _order("undo", None, force, names)
            return await decisions.undo(self._client, self.id, order, dry_run=True)

    async def resume(
        self,
        input: Any = decisions.SAME_INPUT,
        *,
        id: str | None = None,
        budget: Budget | Decimal | float | str | None = None,
        deadline: Duration | None = None,
        by: str | None = None,
        force: bool = False,
    ) -> "Run":
        """Start a run that goes on from this one, which has been stopped, and give it.

        It has this one's input and options, but for those given. A run is resumed once, so a
        repeat gives the same new run.
        """
        changes = {
            "id": id and check_id(id),
            "input": input,
            "budget": budget,
            "deadline": deadline,
        }
        with translated(self._temporal, self.id):
            order = _order("resume", by, force)
            newer = await decisions.resume(self._client, self.id, order, changes, dry_run=False)
        return Run(self._client, str(newer))

    async def forecast_resume(
        self,
        input: Any = decisions.SAME_INPUT,
        *,
        id: str | None = None,
        budget: Budget | Decimal | float | str | None = None,
        deadline: Duration | None = None,
        force: bool = False,
    ) -> Forecast:
        """What `resume` could reuse. It raises where that would, and is `too-late` after one."""
        changes = {
            "id": id and check_id(id),
            "input": input,
            "budget": budget,
            "deadline": deadline,
        }
        with translated(self._temporal, self.id):
            order = _order("resume", None, force)
            foreseen = await decisions.resume(self._client, self.id, order, changes, dry_run=True)
        assert isinstance(foreseen, Forecast)
        return foreseen

    async def retry(
        self, step: str | None = None, *, by: str | None = None, force: bool = False
    ) -> Outcome:
        """Run the failed undos again, or one that failed or is held, and wait for them.

        Once a newer run with the same `supersede` key has begun, this needs `force`.
        """
        with translated(self._temporal, self.id):
            await orders.order(self._client, self.id, "retry", step, by=by, force=force)
        return await self.show()

    async def resolve(self, name: str, note: str, *, by: str | None = None) -> Outcome:
        """Record that a step or a child has been mended by hand."""
        with translated(self._temporal, self.id):
            await orders.order(self._client, self.id, "resolve", name, by=by, note=note)
        return await self.show()

    async def wind_down(self, *, by: str | None = None) -> Outcome:
        """Stop and undo a stranded run from its ledger, with none of its delegation's code.

        Returns once the follow-up has done all that it can for now. Raises UsageError for a run
        that can still act, or has settled by itself.
        """
        with translated(self._temporal, self.id):
            run = await self._find()
            if isinstance(run, RunTree) or outcomes.is_stored(run):
                ended = await but_for_its_result(outcomes.read(self._temporal, run))
                advice = "nothing is owed" if ended.clean else "mend it with `retry` or `resolve`"
                raise UsageError(
                    f"{self.id} is not stranded: it has settled, as {ended.state}; {advice}"
                )
            await orders.wind_down(self._client, self.id, by and clip(by, 100))
            await orders.order(self._client, self.id, "retry", None, by=by)
        return await self.show()

    async def _find(self) -> WorkflowExecutionDescription | RunTree:
        return await outcomes.find(self._temporal, self.id)


def _names(names: Collection[str]) -> list[str]:
    if not (isinstance(names, Collection) and all(isinstance(name, str) for name in names)):
        raise UsageError(f"each name must be text, but there is {clip(repr(names), 200)}")
    return list(dict.fromkeys(names))


def _order(
    verb: Literal["undo", "resume"], by: str | None, force: bool, names: Collection[str] = ()
) -> Order:
    decision = Decision(verb=verb, names=_names(names), by=by and clip(by, 200))
    return Order(decision=decision, force=force)
