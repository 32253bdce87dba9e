"""`@effect`: declares on a function what it does to the world, whoever comes to call it."""

import asyncio
import contextlib
import functools
import inspect
import multiprocessing
import os
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Literal, Protocol, TypeVar, cast

from pydantic import TypeAdapter
from pydantic_core import to_json
from temporalio import activity, workflow

from countermand.model import names
from countermand.model.errors import UsageError, describe
from countermand.model.inputs.durations import Duration
from countermand.saga.work.awaiting import MethodCall
from countermand.saga.work.effect import EffectWork
from countermand.saga.workflow import current_saga
from countermand.step.context import NoEffect
from countermand.step.declarations import Declared, Effect

Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")
Arguments = inspect.BoundArguments


class Recorder(Protocol):
    """Makes each call in an attempt at a step, once it is in the ledger."""

    async def call(self, declared: Declared, given: Arguments) -> Any: ...

    def call_sync(self, declared: Declared, given: Arguments) -> Any: ...


recorder: ContextVar[Recorder | None] = ContextVar("countermand.recorder")
"""A worker sets it in every activity: to None in an undo, where calls are plain."""

declared_here: dict[str, Declared] = {}
"""By id, every such function that this process has defined."""
_workers: list[object] = []
_WORKER = "COUNTERMAND_WORKER_PID"
"""Tells a process of a step's pool, forked or spawned, that it is not outside any run."""


def effect(
    function: None = None,
    /,
    *,
    undo: Callable[..., object] | None = None,
    read_only: bool = False,
    irreversible: bool = False,
    approve: bool = False,
    timeout: Duration | None = None,
    on_cancel: Literal["wait", "interrupt"] = "wait",
    undo_timeout: Duration | None = None,
    undo_attempts: int | None = None,
    omit: Collection[str] = (),
) -> Callable[[Function], Function]:
    """Say that a function has an `undo`, is `read_only`, or is `irreversible`.

    Inside a run, each call is in the ledger before it acts. Outside any run it is a plain call.
    The arguments named in `omit` are left out of the ledger, so they need not be JSON.
    """
    what = Effect(
        undo=undo,
        read_only=read_only,
        irreversible=irreversible,
        approve=approve,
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
    if (found := _recorder_for(declared)) is None:
        return await start()
    return cast(T, await found.call(declared, declared.signature.bind(**arguments)))


def _wrapper(declared: Declared) -> Callable[..., Any]:
    function, bind = declared.function, declared.signature.bind

    async def call(*args: Any, **kwargs: Any) -> Any:
        if workflow.in_workflow():
            return await _as_step(declared, bind(*args, **kwargs))
        if (found := _recorder_for(declared)) is None:
            return await function(*args, **kwargs)
        return await found.call(declared, bind(*args, **kwargs))

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        if workflow.in_workflow():  # Nothing can block there, so its caller must await it.
            body = functools.partial(_as_step, declared, bind(*args, **kwargs))
            return MethodCall(current_saga()._run, declared.name, body)
        if (found := _recorder_for(declared)) is None:
            return function(*args, **kwargs)
        return found.call_sync(declared, bind(*args, **kwargs))

    return call if inspect.iscoroutinefunction(function) else call_sync


def _recorder_for(declared: Declared) -> Recorder | None:
    try:
        if recorder.get() is None or os.environ.get(_WORKER) == str(os.getpid()):
            return recorder.get()
    except LookupError:
        parent = multiprocessing.parent_process()
        if not _workers and (parent is None or os.environ.get(_WORKER) != str(parent.pid)):
            return None
    raise UsageError(
        f"{declared.name} was not run: it was called on a worker, but not in the context "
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
    left_out = [each for each, value in given.arguments.items() if declared.omits(each, value)]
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
    if what.approve:
        await saga.approve(what.question(name, arguments))
    options = {k: v for k, v in vars(what).items() if k not in ("approve", "in_workflow")}
    returns = declared.hints.get("return")
    return await EffectWork(
        saga._run, run_as_step, declared.id, arguments, returns, name=name, **options
    )


@activity.defn(name=names.RUN_EFFECT)
async def run_as_step(call: dict[str, Any]) -> Any:
    if (declared := declared_here.get(call["function"])) is None:
        raise NoEffect(f"this worker has not imported {call['function']}")
    values, given = dict(call["arguments"]), declared.signature.bind_partial()
    for name, parameter in declared.signature.parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            given.arguments[name] = values
        elif name in values:
            is_many = parameter.kind == parameter.VAR_POSITIONAL
            takes = TypeAdapter[Any](Any if is_many else declared.hints.get(name, Any))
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
