"""A child delegation: a child workflow, cancelled through Temporal."""

import asyncio
import json
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.exceptions import (
    CancelledError,
    TerminatedError,
    TimeoutError,
    WorkflowAlreadyStartedError,
)

from countermand.model import limits, names, sessions
from countermand.model.entry import RunEntry
from countermand.model.errors import describe
from countermand.model.messages import CancelRequest, Link, Options, Resumes
from countermand.model.views.markdown import code
from countermand.saga import legacy, patches, payloads, visibility
from countermand.saga.delegation import Delegation
from countermand.saga.run import RunState
from countermand.saga.scheduler import failure_of
from countermand.saga.work.base import Work
from countermand.saga.work.step import pack_argument

T = TypeVar("T")


class ChildWork(Work[T]):
    _entry: RunEntry

    def __init__(
        self,
        run: RunState,
        delegation: Delegation[Any, T],
        argument: object,
        name: str | None = None,
        adopt: bool | None = None,
        **fields: Any,
    ) -> None:
        self._is_by_default = adopt is None
        fields["adopt"] = fields.get("on_cancel") != "detach" if adopt is None else adopt
        self._delegation = delegation
        self._argument = pack_argument(delegation.name, argument, delegation.input_type)
        super().__init__(
            run, name, delegation.name, kind="delegation", target=delegation.name, **fields
        )

    def _payloads(self) -> list[Payload]:
        return [self._argument.payload]

    def _result_type(self) -> Any:
        return self._delegation.result_type

    def _reuse(self, result: RawValue) -> None:
        self._result: T = payloads.unpack(result, self._delegation.result_type)
        self._ledger.move(self._entry, "completed")

    def _launch(self) -> int:
        run, entry = self._run, self._entry
        path = self._ledger.path(entry)
        run_id = legacy.derived_id(names.fitted(f"{entry.owner}/{path}"), f"{entry.owner}/{path}")
        depth = run.link.depth + 1 if run.link else 1
        if depth > limits.DEPTH:
            run.overflow(f"delegations are nested more than {limits.DEPTH} deep")
            return 0
        if len(run_id.encode()) > limits.ID_BYTES:
            run.overflow(f"the id of {entry.name} would be longer than {limits.ID_BYTES} bytes")
            return 0
        if entry.on_cancel != "detach":
            run.adopts = patches.is_on(names.ADOPT_PATCH)
            # In a replay the journal has said, for a framework's tool was adopted before, too.
            if self._is_by_default and not (run.adopts or workflow.unsafe.is_replaying()):
                self._ledger.change(entry, adopt=False)
        stoppable = entry.on_cancel == "cancel"
        contender = run.is_contender(entry)
        provisional = (
            contender and entry.on_cancel != "detach" and patches.is_on(names.LOSERS_PATCH)
        )
        link = Link(
            key=entry.key,
            depth=depth,
            grace=run.grace,
            deadline=self._set_time_limit(),
            gated=stoppable,
            contender=contender,
            metered=run.root.budget is not None or bool(run.link and run.link.metered),
            adopt=entry.adopt or provisional,
            lineage=run.lineage(entry),
            agents_called=sessions.agents_called(self._ledger),
        )
        options = Options(principal=run.options.principal)
        memo = {names.LINK: link.plain(), names.OPTIONS: options.plain()}
        if entry.inherits is not None:
            first = workflow.info().first_execution_run_id
            resumes = Resumes(run=entry.owner, execution=first, key=entry.inherits)
            memo[names.RESUMES] = resumes.plain()
        policies = workflow.ParentClosePolicy
        start = workflow.start_child_workflow(
            self._delegation.name,
            self._argument,
            id=run_id,
            result_type=RawValue,
            id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE,
            parent_close_policy=policies.REQUEST_CANCEL if stoppable else policies.ABANDON,
            memo=memo,
            search_attributes=visibility.of_child(run.options)
            if run.visibility.searchable
            else None,
            static_summary=code(path, 100),
        )
        self._ledger.move(entry, "starting", run_id=run_id, provisional=provisional)
        run.scheduler.follow(start, self._started_up)
        return 1000 + payloads.cost(self._argument)

    def _started_up(self, start: asyncio.Future[Any]) -> None:
        run, entry = self._run, self._entry
        if error := failure_of(start):
            taken = isinstance(error, WorkflowAlreadyStartedError)
            why = f"another run has the id {entry.run_id}" if taken else describe(error)
            self._ledger.move(entry, "unsent", error=why, run_id=None)
            return
        handle: workflow.ChildWorkflowHandle[Any, Any] = start.result()

        def go() -> int:
            if entry.reason is None and entry.live:
                run.scheduler.follow(handle.signal(names.GO))
            return 500

        def cancel() -> int:
            assert entry.reason is not None
            request = CancelRequest(**dict(entry.reason), stop_by=entry.stop_by, door="parent")
            request.in_feed, request.keep = run.is_announced, entry.to_keep
            handle.cancel(reason := json.dumps(request.plain()))
            return 500 + len(reason)

        run.scheduler.stoppers[entry.key] = lambda: run.scheduler.urgent.append(cancel)
        # A wind-down that came while it was starting had no handle to cancel it with.
        self._ledger.move(entry, "running", told=False, execution=handle.first_execution_run_id)
        if entry.on_cancel == "cancel":
            run.scheduler.forward.append(go)
        run.scheduler.follow(handle, self._closed)

    def _closed(self, handle: asyncio.Future[Any]) -> None:
        del self._run.scheduler.stoppers[self._entry.key]
        if (error := failure_of(handle)) and isinstance(error.__cause__, CancelledError):
            self._run.child_ledgers.collect(self._entry, lambda: self._conclude(handle))
        else:
            self._conclude(handle)

    def _conclude(self, handle: asyncio.Future[Any]) -> None:
        entry, error = self._entry, failure_of(handle)
        # One that was cut off after its last notice is an orphan all the same, and will be swept.
        cut_off = error is not None and isinstance(error.__cause__, TerminatedError | TimeoutError)
        if entry.settled_at is None or entry.verdict is None or cut_off:
            how = describe(error.__cause__ or error) if error else "it sent none"
            lost = f"it closed with no Outcome ({how}), so what it left behind is unknown"
            self._ledger.move(entry, "failed", unclean=lost, error=lost, asking=False)
            self._give_back()
            return
        self._ledger.move(entry, entry.verdict)
        if entry.verdict != "completed":
            return
        try:
            self._result = payloads.unpack(handle.result(), self._delegation.result_type)
        except Exception as error:
            why = f"its result does not match its return type: {describe(error)}"
            self._ledger.change(entry, error=why)

    def _give_back(self) -> None:
        """The undos of an orphan are for its follow-up, whatever its last notice said."""
        child = self._entry
        adopted = list(filter(self._ledger.owns, self._ledger.subtree(child)[1:]))
        if adopted and patches.is_on(names.ORPHANED_CHILD_PATCH):
            for entry in adopted:
                self._ledger.change(entry, owner=child.run_id)
            self._ledger.change(child, verdict="failed")

    def _value(self) -> T:
        return self._result
