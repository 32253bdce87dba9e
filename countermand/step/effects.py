"""`@effect`: declares on a function what it does to the world, whoever comes to call it."""

import asyncio
import contextlib
import functools
import inspect
import multiprocessing
import os
import uuid
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Literal, Protocol, TypeVar, cast

from pydantic import TypeAdapter
from pydantic_core import to_json, to_jsonable_python
from temporalio import activity, workflow

from countermand.agents.processes import worker_records
from countermand.model import names
from countermand.model.errors import UsageError, describe
from countermand.model.inputs.durations import Duration
from countermand.model.questions import OnDecline
from countermand.saga.work.awaiting import MethodCall
from countermand.saga.work.effect import EffectWork
from countermand.saga.workflow import current_saga
from countermand.step import approvals, callers
from countermand.step.approvals import Approval, Declined, Request
from countermand.step.context import NoEffect, keyed
from countermand.step.declarations import Declared, Effect
from countermand.step.parameters import Parameters

Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")


class Arguments(inspect.BoundArguments):
    """Of one call. Whoever asks a person about it leaves the decision here."""

    is_covered = False
    """Its caller has seen to its approval."""
    approval: Approval | None = None

    def request(self, declared: Declared, arguments: dict[str, Any]) -> Request | None:
        if self.is_covered or not declared.effect.approve:
            return None
        return Request(declared.name, declared.effect, arguments, *declared.editable)

    def take(self, approval: Approval) -> None:
        self.approval = approval
        if approval.changes:
            self.apply_defaults()
        parameters = self.signature.parameters.values()
        rest = next((each.name for each in parameters if each.kind == each.VAR_KEYWORD), None)
        for name, value in approval.changes.items():
            if rest is None or (name != rest and name in self.arguments):
                self.arguments[name] = value
            else:
                self.arguments[rest] = {**self.arguments[rest], name: value}

    @property
    def declined(self) -> Declined | None:
        return self.approval.declined if self.approval else None


def _bind(declared: Declared, /, *args: Any, **kwargs: Any) -> Arguments:
    given = Arguments(declared.signature, declared.signature.bind(*args, **kwargs).arguments)
    given.is_covered = approvals.is_covered(declared)
    return given


class Recorder(Protocol):
    """Makes each call in an attempt at a step, once it is in the ledger."""

    async def call(self, declared: Declared, given: Arguments) -> Any: ...

    def call_sync(self, declared: Declared, given: Arguments) -> Any: ...

    async def approve(self, request: Request) -> Approval: ...


recorder: ContextVar[Recorder | None] = ContextVar("countermand.recorder")
"""A worker sets it in every activity: to None in an undo, where calls are plain."""

declared_here: dict[str, Declared] = {}
"""By id, every such function that this process has defined."""
_workers: list[object] = []
_WORKER = worker_records.VARIABLE
"""Tells a process of a step's pool, forked or spawned, that it is not outside any run."""


def effect(
    function: None = None,
    /,
    *,
    undo: Callable[..., object] | None = None,
    read_only: bool = False,
    irreversible: bool = False,
    approve: bool | Callable[..., object] = False,
    on_decline: OnDecline = "cancel",
    timeout: Duration | None = None,
    on_cancel: Literal["wait", "interrupt"] = "wait",
    undo_timeout: Duration | None = None,
    undo_attempts: int | None = None,
    omit: Collection[str] = (),
) -> Callable[[Function], Function]:
    """Say that a function has an `undo`, is `read_only`, or is `irreversible`.

    Inside a run, each call is in the ledger before it acts. Outside any run it is a plain call.
    The arguments named in `omit` are left out of the ledger, so they need not be JSON.
    With `approve` a person is asked first: always, or if that function of the arguments is true.

    The function may be async or not, and keeps its signature and docstring. It must do all its work
    before it returns. `self` and a framework's context are always left out of the ledger. What a
    model wrote for an omitted argument is still in the record of its turn. The other options are
    those of `Effect`.

    - In a delegation's own code, the call runs as a step. You must await it, and the function must
      be at the top of a module.
    - Inside a step, each call has a `step_key()` of its own. After a cancel it raises
      `asyncio.CancelledError`. If its caller is cancelled, as by `asyncio.wait_for`, it is undone;
      a time-out of `concurrent.futures` cancels nothing, so there it stands. If it could not be
      undone, the same call is refused.
    - In an undo it is a plain call. In a process pool, or below a plain child workflow, it raises.
    - A task keeps the context of the step that made it. So a consumer that serves many runs must
      run each job in the context of the step that queued it.
    """
    what = Effect(
        undo=undo,
        read_only=read_only,
        irreversible=irreversible,
        approve=approve,
        on_decline=on_decline,
        timeout=timeout,
        on_cancel=on_cancel,
        undo_timeout=undo_timeout,
        undo_attempts=undo_attempts,
    )

    def decorate(function: Function) -> Function:
        if not inspect.isfunction(function) or hasattr(function, names.EFFECT_MARK):
            name = getattr(function, "name", None) or getattr(function, "__name__", function)
            raise UsageError(f"put one @effect right above the `def` of {name}, below any others")
        declared = Declared(function, what, [omit] if isinstance(omit, str) else omit)
        if not what.is_declared:
            raise UsageError(
                f"the effect of {declared.name}: give undo=, read_only=True or irreversible=True"
            )
        if not workflow.unsafe.in_sandbox():
            declared_here[declared.id] = declared
        wrapper = functools.wraps(function)(_wrapper(declared))
        vars(wrapper)[names.EFFECT_MARK] = declared
        return cast(Function, wrapper)

    return decorate if function is None else decorate(function)


async def as_effect(
    name: str, what: Effect, arguments: Mapping[str, Any], start: Callable[[], Awaitable[T]]
) -> T:
    """Inside a step, run `start()` as one call of an `@effect` function with these arguments.

    It is for a framework's tool, whose function is not at hand. If `what` declares nothing, the
    call reads `unknown` once it is wound down.
    """

    async def function(**_: Any) -> T:
        return await start()

    function.__name__ = function.__qualname__ = name
    declared = Declared(function, what, ())
    declared.editable = None, None
    if (found := _recorder_for(name)) is None:
        return await start()
    given = _bind(declared, **arguments)
    result = await found.call(declared, given)
    return cast(T, given.declined or result)


async def approve_call(
    name: str,
    what: Effect,
    arguments: Any,
    *,
    function: Callable[..., Any] | None = None,
    schema: Mapping[str, Any] | None = None,
) -> Approval:
    """Ask a person about one call of a framework's tool, if `what` says to. It does not run it.

    They may change the `arguments` only if there is a `function` or a JSON `schema` for those to
    fit. Outside any run, nobody is asked.
    """
    arguments = to_jsonable_python(arguments, fallback=str)
    declared = getattr(function, names.EFFECT_MARK, None)
    if not what.approve:
        return Approval(arguments, parameters=declared and declared.parameters)
    parameters = declared.parameters if declared else function and Parameters(function)
    request = Request(name, what, arguments, parameters, schema)
    if workflow.in_workflow():
        approval = await approvals.ask_in_workflow(current_saga()._run, request)
    elif (found := _recorder_for(name)) is None or not request.is_needed():
        approval = Approval(arguments)
    else:
        approval = await found.approve(request)
    return replace(approval, parameters=parameters)


def _wrapper(declared: Declared, tells_models: bool = True) -> Callable[..., Any]:
    function, bind = declared.function, functools.partial(_bind, declared)

    async def call(*args: Any, **kwargs: Any) -> Any:
        if workflow.in_workflow():
            return await _as_step(declared, bind(*args, **kwargs))
        if (found := _recorder_for(declared.name)) is None:
            with _plain_call():
                return await function(*args, **kwargs)
        given = bind(*args, **kwargs)
        return for_the_caller(given, await found.call(declared, given))

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        if workflow.in_workflow():  # Nothing can block there, so its caller must await it.
            body = functools.partial(_as_step, declared, bind(*args, **kwargs))
            return MethodCall(current_saga()._run, declared.name, body)
        if (found := _recorder_for(declared.name)) is None:
            with _plain_call():
                return function(*args, **kwargs)
        given = bind(*args, **kwargs)
        return for_the_caller(given, found.call_sync(declared, given))

    def for_the_caller(given: Arguments, result: Any) -> Any:
        """A model must hear of a change. Other code needs the result as the function gave it."""
        approval = given.approval
        if approval is None or not (approval.declined or approval.changes):
            return result
        if not (tells_models and callers.is_a_framework(inspect.currentframe(), is_sync)):
            return approval.declined or result
        if approval.declined:
            return str(approval.declined)
        return approval.for_a_model(result) if callers.is_data(result) else result

    is_sync = not inspect.iscoroutinefunction(function)
    return call_sync if is_sync else call


def _plain_call() -> contextlib.AbstractContextManager[None]:
    """Nothing records it, but its code may still ask for a key."""
    return contextlib.nullcontext() if activity.in_activity() else keyed(str(uuid.uuid4()))


def _recorder_for(name: str) -> Recorder | None:
    try:
        if recorder.get() is None or os.environ.get(_WORKER) == str(os.getpid()):
            return recorder.get()
    except LookupError:
        parent = multiprocessing.parent_process()
        if not _workers and (parent is None or os.environ.get(_WORKER) != str(parent.pid)):
            return None
    raise UsageError(
        f"{name} was not run: it was called on a worker, but not in the context "
        "of a step, so no run could undo it; start threads with asyncio.to_thread, or run their "
        "work in contextvars.copy_context()"
    )


def any_is_sync() -> bool:
    return not all(inspect.iscoroutinefunction(each.function) for each in _all_declared())


def undos() -> list[Callable[..., Any]]:
    """A worker serves them all, for it cannot tell which functions its agents will come to call."""
    return [each.effect.undo for each in _all_declared() if each.effect.undo is not None]


def _all_declared() -> list[Declared]:
    return list(declared_here.values())


@contextlib.contextmanager
def in_a_worker() -> Iterator[None]:
    """For as long as this lasts, a call with no context cannot be taken to be outside any run."""
    _workers.append(token := object())
    os.environ[_WORKER] = str(os.getpid())
    try:
        yield
    finally:
        _workers.remove(token)


async def _as_step(declared: Declared, given: Arguments) -> Any:
    saga, name, what = current_saga(), declared.name, declared.effect
    omits = declared.parameters.omits
    left_out = [each for each, value in given.arguments.items() if omits(each, value)]
    if left_out or "<locals>" in declared.id:
        why = f"cannot be sent its argument {left_out[0]!r}" if left_out else "cannot import it"
        raise UsageError(
            f"{name} was not run: in workflow code it is a step, whose worker {why}; "
            "define it at the top of a module with JSON arguments, or call it inside a step"
        )
    arguments = declared.arguments(given)
    if any(each in repr(given.arguments) for each in ("Secret('", "SecretStr('", "SecretBytes(")):
        raise UsageError(
            f"{name} was not run: in workflow code its arguments go through history, where a "
            "secret is masked; have it read the secret itself"
        )
    if request := given.request(declared, arguments):
        given.take(await approvals.ask_in_workflow(saga._run, request, given.arguments))
        if given.declined:
            return given.declined
        arguments = declared.arguments(given)
    not_a_steps = ("approve", "on_decline", "in_workflow")
    options = {k: v for k, v in vars(what).items() if k not in not_a_steps}
    returns = declared.parameters.hints.get("return")
    return await EffectWork(
        saga._run, run_as_step, declared.id, arguments, returns, name=name, **options
    )


@activity.defn(name=names.RUN_EFFECT)
async def run_as_step(call: dict[str, Any]) -> Any:
    if (declared := declared_here.get(call["function"])) is None:
        raise NoEffect(f"this worker has not imported {call['function']}")
    values, given = dict(call["arguments"]), Arguments(declared.signature, OrderedDict())
    for name, parameter in declared.signature.parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            given.arguments[name] = values
        elif name in values:
            is_many = parameter.kind == parameter.VAR_POSITIONAL
            takes = TypeAdapter[Any](Any if is_many else declared.parameters.hints.get(name, Any))
            try:
                given.arguments[name] = takes.validate_json(to_json(values.pop(name)))
            except ValueError as error:
                raise NoEffect(
                    f"{declared.name} cannot take its {name}: {describe(error)}"
                ) from None
    given.apply_defaults()
    found = recorder.get()
    assert found is not None
    if inspect.iscoroutinefunction(declared.function):
        return await found.call(declared, given)
    return await asyncio.to_thread(found.call_sync, declared, given)
