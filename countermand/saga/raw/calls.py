"""Enters in the ledger what a delegation's code starts with Temporal's own calls.

The real call always waits for its work to end, whatever cancellation type the code asked for. The
code gets a handle of ours in its place, which treats a cancel as that type says.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import CancelledError, NexusOperationError, TimeoutError

from countermand.model import limits, names
from countermand.model.calls import OnStepCancel
from countermand.model.entry import Entry, StepEntry
from countermand.model.errors import UsageError, clip, describe
from countermand.model.messages import DEPENDENCY_FAILED, SUPERSEDED, WorkflowEnd
from countermand.model.values import Reason
from countermand.saga import patches, payloads
from countermand.saga.attempts import Attempts, activity_id, was_stopped
from countermand.saga.raw.errors import cancel_error
from countermand.saga.recovery import READING
from countermand.saga.run import RunState, Turn
from countermand.saga.scheduler import failure_of, is_being_evicted
from countermand.saga.step_header import Start


class Handle(asyncio.Future[Any]):
    """Stands in for Temporal's handle, and has its attributes."""

    def __init__(self, call: "RawCall") -> None:
        super().__init__()
        self._call = call

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        if is_being_evicted():
            return super().cancel()
        self._call.cancel()
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call.real, name)

    def end(self, result: Any = None, error: BaseException | None = None) -> None:
        if self.done():
            return
        if error is None:
            self.set_result(result)
        elif type(error) is asyncio.CancelledError:
            super().cancel()
        else:
            self.set_exception(error)
            self.exception()  # Nothing may await it, and asyncio would log that.


class RawCall:
    """One activity, local activity, child workflow or Nexus operation."""

    def __init__(self, run: RunState, scope: Entry, entry: StepEntry, cancellation: str) -> None:
        self._run, self._scope, self.entry = run, scope, entry
        self._cancellation = cancellation
        self.real: Any = None
        self._started, self._result = Handle(self), Handle(self)
        self._cancelled = False

    @classmethod
    def open(cls, run: RunState, name: str, cancellation: str, **fields: Any) -> Self | None:
        """None if the run keeps no account of such calls. One that may not start is `unsent`."""
        if not patches.is_on(names.RAW_CALLS_PATCH):
            return None
        scope = scope_for(run)
        is_clean_up = scope.reason is not None and (scope.told or scope.key in run.scopes.aware)
        if is_clean_up:
            fields.setdefault("on_cancel", "finish")
            if run.scopes.tasks.get(scope.key) is asyncio.current_task():
                run.scheduler.stoppers[scope.key] = lambda: None  # Its code has had the cancel.
        may_start = _is_open(run, scope) and (scope.reason is None or is_clean_up)
        default = name.replace("/", "-")[: limits.NAME_LENGTH - 8]
        phase = "starting" if may_start else "unsent"
        entry = run.scopes.register(
            StepEntry, scope, None, default, kind="step", target=name, phase=phase, **fields
        )
        if may_start and not run.admit(entry):
            run.ledger.move(entry, "unsent")
        return cls(run, scope, entry, cancellation)

    def start_activity(
        self,
        start: Start,
        send: Callable[[Start], Any],
        on_cancel: OnStepCancel | None = None,
        max_silence: float | None = None,
    ) -> Any:
        def arguments() -> list[Payload]:
            return workflow.payload_converter().to_payloads(start.args)

        def go(reused: RawValue | None) -> None:
            if reused is None:
                attempts = Attempts(self._run, self.entry, on_cancel, max_silence)
                self._send_activity(start, send, attempts)
            else:
                self._returned(result := payloads.unpack(reused, start.ret_type))
                self._result.end(result)

        self._in_its_turn(Turn(self.entry, arguments, go, start.ret_type), self._result)
        return self._result

    def _in_its_turn(self, start: Turn, handle: Handle) -> None:
        """At once, unless an add-on takes it over. Clean-up after a cancel never waits."""
        entry, go, context = self.entry, start.go, contextvars.copy_context()

        def later(reused: RawValue | None) -> None:
            if entry.reason is not None:
                self._run.ledger.move(entry, "unsent")
                handle.end(error=self._cancel_error())
            elif not entry.live:
                handle.end(error=UsageError(entry.error))
            else:
                try:
                    context.run(go, reused)
                except Exception as error:
                    handle.end(error=error)

        start.go = later
        if not entry.live:
            self._refuse(handle)
        elif entry.reason is None and any(each.before_start(start) for each in self._run.hooks):
            # So that an eviction ends the handle.
            self._run_beside(
                self._run.scheduler.until(lambda: self._result.done() or _has_failed(handle))
            )
        else:
            go(None)

    def _send_activity(
        self, start: Start, send: Callable[[Start], Any], attempts: Attempts
    ) -> None:
        run, entry = self._run, self.entry
        start = replace(
            start,
            activity_id=start.activity_id or activity_id(entry),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        try:
            self.real = send(attempts.prepare(start))
        except Exception as error:
            run.ledger.move(entry, "unsent", error=describe(error))
            raise

        async def watch() -> None:
            run.scheduler.activities += 1
            end = await self._real_end(self.real, partial(attempts.cancel, self.real))
            run.scheduler.activities -= 1
            if error := failure_of(end):
                attempts.failed(error)
                run.notice_native_cancel()
                self._cancelled |= was_stopped(error)
            else:
                self._returned(end.result())
            await self._activity_ended()
            self._pass_on(end, self._result)

        self._run_beside(watch())

    def _returned(self, value: object) -> None:
        self._run.ledger.move(self.entry, "completed")

    async def _activity_ended(self) -> None:
        """The ledger has its end, and the code that awaits it does not yet."""
        if self.entry.phase != "completed" and self._run.ledger.children(self.entry):
            await self._wind_down()  # It has called `@effect` functions.

    async def _wind_down(self) -> None:
        run, entry = self._run, self.entry
        if entry.reason is None:
            note = clip(f"{entry.name} failed: {entry.error}", 500)
            run.scheduler.abandon(entry, Reason(code=DEPENDENCY_FAILED, note=note))
            await run.scheduler.until(
                lambda: self._scope.reason or not run.ledger.is_unwinding(entry)
            )

    async def start_other(self, send: Callable[[], Awaitable[Any]]) -> Any:
        """A child workflow or a Nexus operation, which has a handle only once it has started."""
        turn = Turn(self.entry, list, lambda _: self._run_beside(self._watch_other(send)))
        self._in_its_turn(turn, self._started)
        await self._started
        return self._result

    async def _watch_other(self, send: Callable[[], Awaitable[Any]]) -> None:
        ledger, entry = self._run.ledger, self.entry
        # In a task that nothing cancels, for the SDK would then drop the handle.
        start = asyncio.ensure_future(send())
        await workflow.wait([start])
        if error := failure_of(start):
            if isinstance(error, NexusOperationError):  # One that needs no token ends here.
                self._operation_failed(error)
            ledger.move(entry, "unsent", error=describe(error), run_id=None)
            return self._pass_on(start, self._started)
        self.real = start.result()
        if self._cancelled:
            self._started.end(error=self._cancel_error())
        self._started.end()
        if entry.raw == "workflow":
            ledger.change(entry, execution=self.real.first_execution_run_id)
        end = await self._real_end(asyncio.ensure_future(self.real), self.real.cancel)
        error = failure_of(end)
        if entry.raw == "workflow":
            await self._workflow_ended(error)
        elif error is not None:
            self._operation_failed(error)
        ledger.move(entry, "completed")
        return self._pass_on(end, self._result)

    async def _workflow_ended(self, error: BaseException | None) -> None:
        """It may have been cut off, or be a delegation that is not clean."""
        found = await self._run.scheduler.control(
            names.CHECK_WORKFLOW, self.entry.plain(), start_to_close_timeout=READING
        )
        self._run.ledger.change(self.entry, unclean=WorkflowEnd.model_validate(found).unclean)
        if error is not None:
            self._failed(error)

    def _operation_failed(self, error: BaseException) -> None:
        self._run.ledger.change(self.entry, unseen=isinstance(error.__cause__, TimeoutError))
        self._failed(error)

    def _failed(self, error: BaseException) -> None:
        if isinstance(cause := error.__cause__ or error, CancelledError):
            self._run.ledger.move(self.entry, "canceled")
        else:
            self._run.ledger.move(self.entry, "failed", error=describe(cause))

    async def _real_end(
        self, real: asyncio.Future[Any], cancel: Callable[[], object]
    ) -> asyncio.Future[Any]:
        run, entry = self._run, self.entry

        def stop() -> None:
            cancel()
            self.cancel()

        run.scheduler.stoppers[entry.key] = stop
        # A wind-down that came while it was starting had nothing to cancel it with.
        run.ledger.move(entry, "running", told=False)
        await workflow.wait([real])
        del run.scheduler.stoppers[entry.key]
        return real

    def _run_beside(self, watch: Any) -> None:
        def evicted(_: object) -> None:
            for handle in (self._started, self._result):
                handle.end(error=asyncio.CancelledError())

        self._run.scheduler.follow(watch, lambda done: done.result()).add_done_callback(evicted)

    # The code's side.

    def cancel(self) -> None:
        run, entry = self._run, self.entry
        self._cancelled = True
        if self._cancellation != "ABANDON":
            if entry.reason is None:
                reason = Reason(code=SUPERSEDED, note="its caller stopped waiting")
                run.scheduler.abandon(entry, reason, insist=True)
            elif entry.on_cancel == "finish":
                run.ledger.change(entry, on_cancel="cancel", told=False)
        if not self._cancellation.endswith("COMPLETED") or entry.on_cancel != "cancel":
            for handle in (self._started, self._result):
                handle.end(error=self._cancel_error())

    def _refuse(self, handle: Handle) -> Handle:
        """Past the end of its scope it stays pending, so that no loop can spin on it."""
        if _is_open(self._run, self._scope):
            self._run.scopes.aware.add(self._scope.key)
            handle.end(error=self._cancel_error())
        else:
            self._run_beside(self._run.scheduler.until(lambda: False))
        return handle

    def _pass_on(self, end: asyncio.Future[Any], handle: Handle) -> None:
        if self._cancelled and self._is_unwanted():
            # With a result or a failure, the code would go on as though there had been no cancel.
            handle.end(error=self._cancel_error())
        elif error := failure_of(end):
            handle.end(error=error)
        else:
            handle.end(end.result())

    def _is_unwanted(self) -> bool:
        return self._scope.reason is not None or self._scope.key in self._run.scopes.closed

    def _cancel_error(self) -> BaseException:
        return cancel_error(self.entry, of_scope=self._is_unwanted())


def _has_failed(handle: Handle) -> bool:
    return handle.done() and failure_of(handle) is not None


def _is_open(run: RunState, scope: Entry) -> bool:
    """Whether something started in `scope` now would be waited for."""
    if scope.reason is None:
        return scope.key not in run.scopes.closed
    return workflow.time() < (scope.stop_by or 0) and run.ledger.is_unwinding(scope)


def scope_for(run: RunState) -> Entry:
    """A task that outlives the branch that made it works for the scope around that branch."""
    scope = run.scope()
    for above in run.ledger.ancestors(scope):
        if scope.reason is None and (scope.kind == "group" or scope.key in run.scopes.closed):
            scope = above
    return scope
