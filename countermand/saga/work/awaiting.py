"""What a Saga's calls return: a coroutine that does nothing until it is awaited.

So a forgotten `await` would skip a step, or an approval, with no sign. A call that is thrown away
by the very statement that made it therefore fails the run. One that is kept and never used is
listed as not started.
"""

import dis
import sys
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Generator, Iterator
from functools import wraps
from types import CodeType, FrameType
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeVar,
)

from countermand.saga.run import RunState
from countermand.saga.scopes import Unused

T = TypeVar("T", covariant=True)
P = ParamSpec("P")
Self = TypeVar("Self", bound="HasRun")

_FRAMES = 12
"""How far up the stack a call may be returned, and still count as just made."""
_DISCARDS = ("POP_TOP", "POP_JUMP", "TO_BOOL")


class HasRun(Protocol):
    _run: RunState


class Call(Coroutine[Any, Any, T], Generic[T]):
    _coroutine: Coroutine[Any, Any, T] | None = None
    _made_at: list[tuple[CodeType, int]] | None = None

    def __init__(self, run: RunState, method: str, name: str, fields: dict[str, Any]) -> None:
        self._run = run
        self._label = f"saga.{method}()" if name == method else f"saga.{method}() of {name}"
        self._made_at = [(frame.f_code, frame.f_lineno) for frame in _stack(sys._getframe(1))]
        self._token = object()
        run.scopes.unused[self._token] = Unused(run.scopes.current(), name, fields)

    @abstractmethod
    async def _perform(self) -> T:
        """What awaiting it does."""

    def _use(self) -> None:
        self._made_at = None
        self._run.scopes.unused.pop(self._token, None)

    def __del__(self) -> None:
        # The garbage collector never runs at these instructions, so a replay finds the same.
        frame = sys._getframe().f_back if self._made_at else None
        if frame is None or (frame.f_code, frame.f_lineno) not in (self._made_at or ()):
            return
        if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_DISCARDS):
            scopes, file = self._run.scopes, frame.f_code.co_filename.rpartition("/")[2]
            scopes.thrown_away = scopes.thrown_away or (
                f"{self._label} at {file}:{frame.f_lineno} was never awaited; put `await` before it"
            )

    # A coroutine, so that asyncio takes it wherever it takes one, but made only when first needed.

    def _started(self) -> Coroutine[Any, Any, T]:
        self._use()
        self._coroutine = self._coroutine or self._perform()
        return self._coroutine

    def __await__(self) -> Generator[Any, None, T]:
        self._use()
        return self._perform().__await__()

    def send(self, value: Any) -> Any:
        return self._started().send(value)

    def throw(self, *exception: Any) -> Any:
        return self._started().throw(*exception)

    def close(self) -> None:
        self._made_at = None  # It was dropped on purpose.
        if self._coroutine is not None:
            self._coroutine.close()


class MethodCall(Call[T]):
    def __init__(
        self, run: RunState, method: str, body: Callable[[], Coroutine[Any, Any, T]]
    ) -> None:
        super().__init__(run, method, method, {"kind": "step"})
        self._body = body

    async def _perform(self) -> T:
        return await self._body()


def must_be_awaited(
    method: Callable[Concatenate[Self, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Self, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    def call(saga: Self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return MethodCall(saga._run, method.__name__, lambda: method(saga, *args, **kwargs))

    return call


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    for _ in range(_FRAMES):
        if frame is not None:
            yield frame
            frame = frame.f_back
