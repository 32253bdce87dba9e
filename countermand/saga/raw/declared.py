"""`Saga.as_step`: makes steps of the activities that other code, such as a framework's, starts."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Any

from pydantic_core import to_jsonable_python
from temporalio.common import RetryPolicy

from countermand.model import limits, names
from countermand.model.calls import OnStepCancel
from countermand.model.comparisons import comparison_for
from countermand.model.effect_calls import digest, keep_result
from countermand.model.entry import StepEntry
from countermand.model.errors import UsageError, clip
from countermand.model.inputs.durations import Duration
from countermand.model.names import check_name
from countermand.model.values import portable, with_sorted_sets
from countermand.saga import patches, payloads
from countermand.saga.raw.calls import RawCall, scope_for
from countermand.saga.run import RunState
from countermand.saga.step_header import Start
from countermand.saga.work import step
from countermand.saga.work.base import time_limit

_REFUSALS = 10
"""Fewer than for other work: each of a framework's retries can take a tenth of a second."""
_MARK = payloads.NOTHING.payload

_in_force: ContextVar[tuple["Declaration", ...]] = ContextVar("countermand.declared", default=())


class Declaration:
    def __init__(
        self,
        run: RunState,
        name: str,
        matching: str,
        *,
        input: Any = None,
        undo: Callable[..., Any] | None = None,
        undo_timeout: Duration | None = None,
        undo_attempts: int | None = None,
        timeout: Duration | None = None,
        max_silence: Duration | None = None,
        retry_policy: RetryPolicy | None = None,
        function: Callable[..., object] | None = None,
        failure_in: Callable[[Any], str | None] | None = None,
        on_cancel: OnStepCancel = "wait",
        **fields: Any,
    ) -> None:
        def as_json() -> Any:
            kept = declared.parameters.recorded(input) if declared else input
            omits = declared and kept != input and patches.is_on(names.OMIT_PATCH)
            return portable(to_jsonable_python(kept if omits else input))

        declared = getattr(function, names.EFFECT_MARK, None)
        self._run, self._matching = run, matching
        self._name = check_name(name)[: limits.NAME_LENGTH - 8]
        self._timeout = time_limit("timeout", timeout)
        self._max_silence = time_limit("max_silence", max_silence)
        self._used = False
        self.undo, self.on_cancel = undo, on_cancel
        self._irreversible = fields.get("irreversible", False)
        # The policy that the activity comes with is that of code which knows nothing of its effect.
        is_once = self._irreversible or fields.get("undeclared")
        self._retries = retry_policy or (step.ONE_ATTEMPT if is_once else None)
        self._input = input = with_sorted_sets(input) or input
        self._arguments = None if fields.get("read_only") else input
        self.failure_in = failure_in
        if declared is not None:
            fields["function"] = declared.id
        self._fields = {
            **fields,
            **step.cancel_fields(name, on_cancel, undo, fields),
            **step.undo_fields(undo, as_json, undo_timeout, undo_attempts),
        }
        if self._irreversible:
            step.refuse_in_contest(run, run.scope(), name)

    @staticmethod
    def of(activity: str) -> "Declaration | None":
        """The innermost one in force that matches an activity's type."""
        return next((d for d in _in_force.get() if fnmatchcase(activity, d._matching)), None)

    def __enter__(self) -> None:
        self._outer = _in_force.get()
        _in_force.set((self, *self._outer))

    def __exit__(self, error_type: object, *_: object) -> None:
        _in_force.set(self._outer)
        if not (self._used or error_type) and (self.undo is not None or self._irreversible):
            raise UsageError(f"{self._name} declares an effect, and started no activity")

    async def __aenter__(self) -> None:
        await self._run.scopes.enter(scope_for(self._run), _REFUSALS)
        self.__enter__()

    async def __aexit__(self, error_type: object, *_: object) -> None:
        self.__exit__(error_type)

    def start(self, start: Start, send: Callable[[Start], Any]) -> Any:
        """Like any step, and unlike a raw call, it is refused after a cancel."""
        run, self._used = self._run, True
        scope = scope_for(run)
        if scope.reason is not None or scope.key in run.scopes.closed:
            return run.scheduler.follow(run.scopes.enter(scope, _REFUSALS))
        if self._timeout is not None:
            start = replace(start, start_to_close_timeout=timedelta(seconds=self._timeout))
        if self._retries is not None:
            start = replace(start, retry_policy=self._retries)
        fields = dict(self._fields)
        if self._arguments is not None:
            arguments = to_jsonable_python(self._arguments, fallback=str)
            fields["digest"] = run.repeats.admit(self._name, arguments)
        if self._input is not None and comparison_for(start.activity) is None:
            given = to_jsonable_python(self._input, fallback=str, bytes_mode="base64")
            fields["fingerprint"] = fields.get("digest") or digest(self._name, given)
        limit = start.start_to_close_timeout or start.schedule_to_close_timeout
        entry = run.scopes.register(
            StepEntry,
            scope,
            None,
            self._name,
            kind="step",
            target=start.activity,
            phase="starting",
            timeout=limit and limit.total_seconds(),
            **fields,
        )
        if not run.admit(entry):
            run.ledger.move(entry, "unsent")
        call = _DeclaredCall(run, scope, entry, "TRY_CANCEL")
        call.declaration = self
        # An undo knows its step by the key, which must therefore be what `step_key()` gives.
        id = None if entry.undo else start.activity_id
        start = replace(start, activity_id=id, summary=clip(run.ledger.path(entry), 100))
        # A worker on another queue may lack the plugin, and could not put segments together.
        if getattr(start, "task_queue", None) in (None, run.scheduler.task_queue):
            start = replace(start, headers={**start.headers, names.REPEATS: _MARK})
        return call.start_activity(start, send, self.on_cancel, self._max_silence)


class _DeclaredCall(RawCall):
    declaration: Declaration

    def _returned(self, value: object) -> None:
        """A framework may hand a tool's failure back as a value."""
        ledger, failure_in = self._run.ledger, self.declaration.failure_in
        failure = failure_in and failure_in(value)
        if failure and patches.is_on(names.FAILED_VALUE_PATCH):
            ledger.move(self.entry, "failed", error=clip(failure))
        elif ledger.move(self.entry, "completed"):
            keep_result(ledger, self.entry, self._result_for_undo(value))

    async def _activity_ended(self) -> None:
        if self.entry.phase != "completed":
            await self._wind_down()
        self._cancelled |= self._scope.reason is not None

    def _result_for_undo(self, returned: object) -> Any:
        """An undo that cannot take it fails. With None, it could pass over what was done."""
        entry, undo = self.entry, self.declaration.undo
        if entry.undo is None and not entry.is_irreversible:
            return None
        try:
            result = entry.result_in(payloads.as_json(payloads.pack(returned)))
        except Exception:
            return f"a {type(returned).__name__} that is not JSON"
        # A framework may not say whether a tool gave data, or the text of its JSON.
        if undo is not None and isinstance(result, dict | list):
            for form in (result, json.dumps(result)):
                with contextlib.suppress(Exception):
                    step.try_undo(undo, entry.input, form)
                    return form
        return result

    def _cancel_error(self) -> BaseException:
        return asyncio.CancelledError()
