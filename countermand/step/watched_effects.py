"""Lets a framework's integration see the `@effect` calls in a step, and record calls of its own."""

import asyncio
import contextlib
import copy
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, Protocol

from countermand.step import effects
from countermand.step.approvals import Approval, Request
from countermand.step.declarations import Declared, Effect
from countermand.step.effects import Arguments, Recorder
from countermand.step.parameters import Parameters


class Watch(Protocol):
    """Of one call."""

    def earlier(self) -> list[Any]:
        """Its result, if it has been made already and is not to be made again."""

    def ended(self, result: Any, error: Exception | None) -> Any:
        """The result or the error for the ledger. The caller still gets the function's own."""


Watcher = Callable[[Callable[..., Any], Effect, Callable[[], dict[str, Any]]], Watch | None]
"""Takes a call's function, effect and arguments. None if the call is on record by other means."""


def recorded(
    function: Callable[..., Any],
    what: Effect,
    like: Callable[..., Any] | None,
    schema: Mapping[str, Any] | None,
) -> Callable[..., Any]:
    declared = Declared(function, what, ())
    if like is not None or schema is not None:
        declared.editable = (Parameters(like) if like and what.approve else None), schema
    return effects._wrapper(declared, tells_models=False)


@contextlib.asynccontextmanager
async def watching(watcher: Watcher) -> AsyncIterator[None]:
    """A block that comes to its end waits for the calls under way, and no later one is made."""
    inner = effects.recorder.get(None)
    watched = None if inner is None else _Watched(inner, watcher)
    token = effects.recorder.set(watched)
    try:
        yield
        if watched:
            await watched.close()
    finally:
        effects.recorder.reset(token)


class _Watched:
    def __init__(self, inner: Recorder, watcher: Watcher) -> None:
        self._inner, self._watcher = inner, watcher
        self._open: list[None] = []
        self._is_closed = False

    async def close(self) -> None:
        while self._open:  # They may be in any thread.
            await asyncio.sleep(0.02)
        self._is_closed = True

    @contextlib.contextmanager
    def _under_way(self) -> Iterator[None]:
        self._open.append(None)
        try:
            if self._is_closed:
                raise asyncio.CancelledError
            yield
        finally:
            self._open.pop()

    def _watch(self, declared: Declared, given: Arguments) -> Watch | None:
        # A call that is made again comes with these, whatever a person has changed them to.
        asked_for = inspect.BoundArguments(given.signature, given.arguments.copy())
        arguments = functools.partial(declared.arguments, asked_for)
        return self._watcher(declared.function, declared.effect, arguments)

    async def approve(self, request: Request) -> Approval:
        return await self._inner.approve(request)

    async def call(self, declared: Declared, given: Arguments) -> Any:
        if (watch := self._watch(declared, given)) is None:
            return await declared.function(*given.args, **given.kwargs)
        if earlier := watch.earlier():
            return earlier[0]
        end = _End(watch)

        async def act(*args: Any, **kwargs: Any) -> Any:
            with end.acting():
                end.result = await declared.function(*args, **kwargs)
            return end.for_the_ledger()

        with self._under_way(), end.recording():
            end.take(await self._inner.call(end.stand_in(declared, act), given))
        return end.for_the_caller()

    def call_sync(self, declared: Declared, given: Arguments) -> Any:
        if (watch := self._watch(declared, given)) is None:
            return declared.function(*given.args, **given.kwargs)
        if earlier := watch.earlier():
            return earlier[0]
        end = _End(watch)

        def act(*args: Any, **kwargs: Any) -> Any:
            with end.acting():
                end.result = declared.function(*args, **kwargs)
            return end.for_the_ledger()

        with self._under_way(), end.recording():
            end.take(self._inner.call_sync(end.stand_in(declared, act), given))
        return end.for_the_caller()


class _End:
    def __init__(self, watch: Watch) -> None:
        self.result: Any = None
        self._watch = watch
        self._error: Exception | None = None
        self._entered: object = None
        self._has_acted = False

    def stand_in(self, declared: Declared, function: Callable[..., Any]) -> Declared:
        """A result can be reused only if the ledger has the function's own."""

        def is_exact(result: Any, returned: object) -> bool:
            return returned is self.result and declared.is_exact(result, returned)

        changed = copy.copy(declared)
        vars(changed).update(function=function, is_exact=is_exact)
        return changed

    def take(self, returned: Any) -> None:
        """A resumed run may have a result for the call, which is then not made."""
        if not self._has_acted:
            self.result = returned
            self._watch.ended(returned, None)

    @contextlib.contextmanager
    def acting(self) -> Iterator[None]:
        self._has_acted = True
        try:
            yield
        except Exception as error:
            self._error = error

    def for_the_ledger(self) -> Any:
        self._entered = self._watch.ended(self.result, self._error)
        if isinstance(self._entered, Exception):
            raise self._entered
        return self._entered

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if error is not self._entered:
                raise

    def for_the_caller(self) -> Any:
        if self._error is not None:
            raise self._error
        return self.result
