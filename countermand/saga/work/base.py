"""Work: what `step`, `delegate`, `branch` and the gathers return. It starts when it is awaited."""

import asyncio
from abc import abstractmethod
from typing import Any, Protocol, TypeVar

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from countermand.model import entry_status, limits
from countermand.model.entry import Entry, class_of
from countermand.model.errors import ChildFailed, UsageError, WorkFailed, clip, describe
from countermand.model.inputs.durations import Duration, seconds
from countermand.model.messages import DEADLINE_EXCEEDED, DEPENDENCY_FAILED, SUPERSEDED
from countermand.model.names import check_name
from countermand.model.values import Reason
from countermand.saga.run import RunState, Turn
from countermand.saga.work.awaiting import Call

T = TypeVar("T", covariant=True)
Exact = TypeVar("Exact")

_METHODS = {"step": "step", "agent": "delegate", "delegation": "delegate", "branch": "branch"}


class Giving(Protocol[Exact]):
    """Work of just this type, so that a mixed `gather` gives `list[Any]`, not `list[object]`."""

    _gives: Exact


class Work(Call[T]):
    """Await it once, or give it to one `gather`, `race` or `quorum`."""

    _failure: type[WorkFailed] = ChildFailed
    _entry: Entry
    _gives: T
    """Only for type checkers: see `Giving`."""

    def __init__(self, run: RunState, name: str | None, default_name: str, **fields: Any) -> None:
        self._ledger = run.ledger
        self._name = None if name is None else check_name(name)
        self._default_name = default_name.replace("/", "-")[: limits.NAME_LENGTH - 8]
        self._fields = fields
        self._cause: BaseException | None = None
        method = _METHODS.get(fields["kind"], default_name)
        super().__init__(run, method, self._name or self._default_name, fields)

    # What each kind of work does.

    def _open(self, parent: Entry) -> None:
        """Enter it in the ledger, as queued."""
        if hasattr(self, "_entry"):
            raise UsageError(
                f"{self._entry.name} was already started; make a new call to repeat it"
            )
        self._use()
        self._entry = self._run.scopes.register(
            class_of(self._fields["kind"]), parent, self._name, self._default_name, **self._fields
        )

    def _start(self) -> None:
        """Its turn has come."""
        self._run.start(Turn(self._entry, self._payloads, self._go, self._result_type()))

    def _payloads(self) -> list[Payload]:
        """Its arguments."""
        return []

    def _result_type(self) -> Any:
        return None

    def _reuse(self, result: RawValue) -> None:
        """Complete it with the result of an earlier run."""
        self._ledger.move(self._entry, "completed")

    def _launch(self) -> int:
        """Send it, and give the size of the commands."""
        raise NotImplementedError

    @abstractmethod
    def _value(self) -> T:
        """Its result, once it has succeeded."""

    # What they share.

    def _go(self, reused: RawValue | None) -> None:
        if reused is None:
            self._run.scheduler.forward.append(self._launch_if_wanted)
        else:
            self._reuse(reused)

    def _launch_if_wanted(self) -> int:
        if self._entry.phase != "queued" or not self._run.admit(self._entry):
            return 0
        self._run.scheduler.note_sending(self._entry)
        try:
            return self._launch()
        except Exception as error:
            self._cause = error
            self._ledger.move(self._entry, "unsent", error=describe(error))
            return 0

    def _set_time_limit(self) -> float | None:
        """Stop the work once its `timeout` is up. Gives the time by which it will be cancelled."""
        entry = self._entry
        if entry.timeout is None:
            return self._run.deadline

        def expire() -> None:
            if not entry.decided:
                note = f"{entry.name} took longer than its timeout of {entry.timeout:g}s"
                self._run.scheduler.abandon(
                    entry, Reason(code=DEADLINE_EXCEEDED, note=note), insist=True
                )

        expires = workflow.time() + entry.timeout
        self._run.scheduler.at(expires, expire)
        return min(expires, self._run.deadline or expires)

    def _error(self) -> WorkFailed:
        entry = self._entry
        why = entry.error
        if why is None and (reason := entry.why_stopped):
            why = f"canceled ({reason.code})" + (f": {reason.note}" if reason.note else "")
        failure = self._failure(
            entry.name, why or entry_status.detail(entry) or "it did not complete"
        )
        failure.__cause__ = self._cause
        return failure

    def _give_up(self) -> WorkFailed:
        """Wind down work that has failed, for it may have had an effect, or still be running."""
        failure = self._error()
        reason = Reason(code=DEPENDENCY_FAILED, note=clip(str(failure), 500))
        self._run.scheduler.abandon(self._entry, reason, insist=True)
        return failure

    async def _perform(self) -> T:
        run = self._run
        scope = await run.enter()
        try:
            self._open(scope)
        except UsageError as error:
            if hasattr(self, "_entry") and self._entry.phase == "queued":
                run.scheduler.abandon(
                    self._entry, Reason(code=DEPENDENCY_FAILED, note=describe(error))
                )
            raise
        entry, failure = self._entry, None
        self._start()
        try:
            await run.scheduler.until(lambda: entry.decided)
        except asyncio.CancelledError:
            # If the scope's token is unset, the caller alone lost interest, as `wait_for` does.
            if scope.reason is None:
                run.scheduler.abandon(
                    entry, Reason(code=SUPERSEDED, note="its caller stopped waiting")
                )
                await run.scheduler.until(lambda: not self._ledger.is_unwinding(entry))
            raise
        if not entry.succeeded and scope.reason is None:
            failure = self._give_up()
            await run.scheduler.until(lambda: scope.reason or not self._ledger.is_unwinding(entry))
        if scope.reason is not None:
            raise run.scopes.cancel_for(scope)
        if failure is not None:
            raise failure
        return self._value()


def time_limit(what: str, value: Duration | None) -> float | None:
    try:
        limit = None if value is None else seconds(value)
    except ValueError as error:
        raise UsageError(f"{what}: {error}") from None
    if limit is not None and limit < 0.001:
        raise UsageError(f"{what} must be at least 1ms; leave it out for the default")
    return limit
