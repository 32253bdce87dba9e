"""A step: one activity, whose undo is in the ledger before it starts."""

import asyncio
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.api.common.v1 import RetryPolicy as RetryPolicyMessage
from temporalio.common import RawValue, RetryPolicy

from countermand.model import limits
from countermand.model.calls import OnStepCancel
from countermand.model.effect_calls import fingerprint_if_unordered, keep_result
from countermand.model.entry import UNDO_ATTEMPTS, UNDO_TIMEOUT, Entry, StepEntry
from countermand.model.errors import StepFailed, UsageError, clip, describe
from countermand.model.inputs.durations import Duration
from countermand.saga import payloads
from countermand.saga._sdk import activity_name
from countermand.saga.attempts import Attempts, activity_id
from countermand.saga.run import RunState
from countermand.saga.scheduler import failure_of
from countermand.saga.step_header import preparing
from countermand.saga.work.base import Work, time_limit

T = TypeVar("T")

NO_ARGUMENT: Any = object()
STEP_TIMEOUT = 60.0
STEP_RETRIES = RetryPolicy(maximum_attempts=3)
ONE_ATTEMPT = RetryPolicy(maximum_attempts=1)


@dataclass(frozen=True)
class Signature:
    name: str
    arguments: list[Any]
    required: int
    result: Any


@cache
def signature(activity: Callable[..., Any]) -> Signature:
    if (name := activity_name(activity)) is None:
        label = getattr(activity, "__name__", repr(activity))
        raise UsageError(f"{label} is not an activity: decorate it with @activity.defn")
    hints = typing.get_type_hints(activity, include_extras=True)
    parameters = [p for p in inspect.signature(activity).parameters.values() if p.name != "self"]
    return Signature(
        name,
        [hints.get(parameter.name) for parameter in parameters],
        sum(parameter.default is parameter.empty for parameter in parameters),
        hints.get("return"),
    )


def try_undo(undo: Callable[..., Any], input: Any, result: Any) -> None:
    """Raise unless `undo` could be called with these values."""
    trial = {"input": input, "result": result, "step_key": "", "reason": {"code": ""}}
    payloads.unpack(payloads.pack(trial), signature(undo).arguments[0])


def undo_fields(
    undo: Callable[..., Any] | None,
    argument: Callable[[], Any],
    timeout: Duration | None,
    attempts: int | None,
) -> dict[str, Any]:
    """What the ledger keeps of an undo. One that could never be called is refused here, in time."""
    if undo is None:
        return {}
    options = undo_options(undo, timeout, attempts)
    try:
        try_undo(undo, value := argument(), None)
    except Exception as error:
        why = f"the undo {options['undo']} cannot take this: {describe(error)}"
        raise UsageError(why) from None
    return {**options, "input": value}


def undo_options(
    undo: Callable[..., Any], timeout: Duration | None, attempts: int | None
) -> dict[str, Any]:
    takes = signature(undo)
    if not takes.arguments or takes.required > 1:
        raise UsageError(f"the undo {takes.name} must take one argument, an Undo")
    if attempts is not None and not (isinstance(attempts, int) and 1 <= attempts <= 1000):
        raise UsageError(f"undo_attempts must be between 1 and 1000, not {attempts!r}")
    return {
        "undo": takes.name,
        "undo_timeout": time_limit("undo_timeout", timeout) or UNDO_TIMEOUT,
        "undo_attempts": attempts or UNDO_ATTEMPTS,
    }


def cancel_fields(
    name: str, on_cancel: OnStepCancel, undo: object, declared: dict[str, Any]
) -> dict[str, Any]:
    """What the ledger keeps of a step's `on_cancel`."""
    if on_cancel not in typing.get_args(OnStepCancel):
        raise UsageError(f"a step's on_cancel is 'wait' or 'interrupt', not {on_cancel!r}")
    check_one_kind(name, undo, declared)
    return {"interrupt": True} if on_cancel == "interrupt" else {}


def check_one_kind(name: str, undo: object, declared: dict[str, Any]) -> None:
    if undo is not None and declared.get("irreversible"):
        raise UsageError(f"{name} cannot both have an undo and be irreversible")
    if declared.get("read_only") and (undo is not None or declared.get("irreversible")):
        raise UsageError(f"{name} is read_only, so it can have no undo and is not irreversible")


def pack_argument(what: str, value: object, hint: Any) -> RawValue:
    try:
        raw = payloads.pack(value)
        payloads.unpack(raw, hint)
    except Exception as error:
        raise UsageError(f"{what} cannot take this input: {describe(error)}") from None
    return raw


def refuse_in_contest(run: RunState, scope: Entry, name: str) -> None:
    if run.is_contender(scope):
        raise UsageError(
            f"{name} is irreversible, so it cannot be part of a race or a quorum, "
            "whose losers are undone; run it once the winner is known"
        )


class StepWork(Work[T]):
    _failure = StepFailed
    _entry: StepEntry

    def __init__(
        self,
        run: RunState,
        activity: Callable[..., Any],
        argument: object,
        *,
        name: str | None = None,
        default_name: str | None = None,
        undo: Callable[..., Any] | None = None,
        undo_timeout: Duration | None = None,
        undo_attempts: int | None = None,
        timeout: Duration | None = None,
        heartbeat_timeout: Duration | None = None,
        retry_policy: RetryPolicy | None = None,
        on_cancel: OnStepCancel = "wait",
        **fields: Any,
    ) -> None:
        self._takes = takes = signature(activity)
        given = int(argument is not NO_ARGUMENT)
        if not takes.required <= given <= len(takes.arguments):
            raise UsageError(
                f"{takes.name} takes {takes.required} arguments, and a step gave it {given}; "
                "a step passes at most one, so put several in a model"
            )
        fields |= cancel_fields(takes.name, on_cancel, undo, fields)
        self._arguments = [pack_argument(takes.name, argument, takes.arguments[0])] if given else []
        self._heartbeat = time_limit("heartbeat_timeout", heartbeat_timeout)
        self._retries = retry_policy or (
            ONE_ATTEMPT if fields.get("irreversible") else STEP_RETRIES
        )
        self._retries.apply_to_proto(RetryPolicyMessage())  # Raises if the policy is invalid.
        raw = self._arguments[0] if given else None
        is_cheap = raw is not None and len(raw.payload.data) < limits.INLINE_BYTES
        if (
            raw is not None
            and (is_cheap or fields.get("irreversible"))
            and b"[" in raw.payload.data
        ):
            fields |= fingerprint_if_unordered(argument)
        super().__init__(
            run,
            name,
            default_name or takes.name,
            kind="step",
            target=takes.name,
            timeout=time_limit("timeout", timeout) or STEP_TIMEOUT,
            **undo_fields(undo, lambda: payloads.as_json(raw), undo_timeout, undo_attempts),
            **fields,
        )

    def _open(self, parent: Entry) -> None:
        if self._fields.get("irreversible"):
            refuse_in_contest(self._run, parent, self._default_name)
        super()._open(parent)

    def _payloads(self) -> list[Payload]:
        return [each.payload for each in self._arguments]

    def _result_type(self) -> Any:
        return self._takes.result

    def _reuse(self, result: RawValue) -> None:
        self._completed(result)

    def _launch(self) -> int:
        run, entry = self._run, self._entry
        self._attempts = Attempts(run, entry, "interrupt" if entry.interrupt else None)
        with preparing(self._attempts.prepare):
            activity = run.scheduler.activity(
                self._takes.name,
                self._finished,
                args=self._arguments,
                activity_id=activity_id(entry),
                summary=clip(self._ledger.path(entry), 100),
                start_to_close_timeout=timedelta(seconds=entry.timeout or STEP_TIMEOUT),
                heartbeat_timeout=self._heartbeat and timedelta(seconds=self._heartbeat),
                retry_policy=self._retries,
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
                **run.scheduler.placement(entry, run.scheduler.task_queue),
            )
        run.scheduler.stoppers[entry.key] = lambda: self._attempts.cancel(activity)
        self._ledger.move(entry, "running")
        return payloads.cost(*self._arguments)

    def _finished(self, activity: asyncio.Future[Any]) -> None:
        del self._run.scheduler.stoppers[self._entry.key]
        if error := failure_of(activity):
            self._cause = self._attempts.failed(error)
        else:
            self._completed(activity.result())

    def _completed(self, raw: RawValue | None) -> None:
        entry, result = self._entry, None
        self._ledger.move(entry, "completed")
        try:
            self._result: T = payloads.unpack(raw, self._takes.result)
            if entry.undo is not None or entry.is_irreversible:
                result = payloads.as_json(raw)
        except Exception as error:
            why = f"its result does not match its return type: {describe(error)}"
            self._ledger.change(entry, error=why)
        keep_result(self._ledger, entry, result)

    def _value(self) -> T:
        return self._result
