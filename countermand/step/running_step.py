"""What a step's code tells its run as it goes: output, progress and spend."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from decimal import Decimal
from typing import Any

from countermand.model import names
from countermand.model.calls import Report
from countermand.model.errors import clip
from countermand.model.transcript import Chunk
from countermand.model.values import AttemptSpend, Spend, checked_parts, spend_of
from countermand.step import watched_effects
from countermand.step.context import step_key
from countermand.step.declarations import Effect

current: ContextVar[Callable[[], "RunningStep"]] = ContextVar("countermand.step")


class RunningStep:
    """One attempt at a step. Its methods do not block, and may be called from any thread.

    A retry replaces the step's output, and adds to its spend.
    """

    def __init__(
        self,
        key: str,
        principal: str | None = None,
        labels: Mapping[str, str] | None = None,
        send: Callable[[Report], object] = lambda report: None,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        self.key = key
        """The same as `step_key()`."""
        self.principal = principal
        self.labels = dict(labels or {})
        self._send, self._is_cancelled = send, is_cancelled
        self._lock = threading.Lock()
        self._lengths: dict[str, int] = {}
        self._known, self._guessed, self._least = Spend(), Spend(), Spend()
        self._total = AttemptSpend()
        self._tasks: dict[object, asyncio.Task[Any]] = {}

    @property
    def cancelling(self) -> bool:
        """Whether the step is no longer wanted. Once true, it stays true."""
        return self._is_cancelled()

    def emit(self, name: str, value: object) -> None:
        """Append text, JSON data, bytes or parts to this step's artifact `name`."""
        if isinstance(value, str):
            value = clip(value, len(value))  # A model's token may be half of a character.
        parts, id = checked_parts("an artifact", value), names.check_name(name, slashes=True)
        with self._lock:
            chunk = _chunk(id, at=self._lengths.get(id, 0))
            chunk.parts = parts
            self._lengths[id] = chunk.end
            self._report(Report(chunks=[chunk]))

    def progress(self, text: str) -> None:
        """Tell those who watch the run how the step is going."""
        with self._lock:
            self._report(Report(progress=clip(str(text))))

    def spend(
        self,
        usd: Decimal | float | str | None = None,
        tokens: int | None = None,
        *,
        estimated: bool = False,
        least_usd: Decimal | float | str | None = None,
        least_tokens: int | None = None,
    ) -> None:
        """Count a cost against the budget. An exact one replaces the `estimated` ones so far.

        If an estimate has a low end, in `least_usd` and `least_tokens`, the budget goes by that.
        """
        amount = spend_of(usd, tokens)
        least = spend_of(
            usd if least_usd is None else least_usd,
            tokens if least_tokens is None else least_tokens,
        )
        with self._lock:
            if estimated:
                self._guessed, self._least = self._guessed + amount, self._least + least
            else:
                self._known, self._guessed, self._least = self._known + amount, Spend(), Spend()
            total = self._known + self._guessed
            self._total = AttemptSpend(usd=total.usd, tokens=total.tokens, estimated=estimated)
            if self._least != self._guessed:
                self._total = self._total.model_copy(update={"least": self._known + self._least})
            self._report(Report())

    def recorded(
        self,
        function: Callable[..., Any],
        effect: Effect,
        *,
        like: Callable[..., Any] | None = None,
        schema: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        """For a framework's tool: `function` as `@effect` would make it. It may declare nothing.

        A person's changes to a call must fit the parameters of `like`, and the JSON `schema`.
        """
        return watched_effects.recorded(function, effect, like, schema)

    def watching_effects(
        self, watcher: watched_effects.Watcher
    ) -> AbstractAsyncContextManager[None]:
        """For a framework: `watcher` has a say in each `@effect` call within the block."""
        return watched_effects.watching(watcher)

    def cancel_at_end(self) -> Callable[[], object]:
        """For a framework: the current task must not outlast the attempt, until this is called."""
        token = object()
        with contextlib.suppress(RuntimeError):  # A thread has only `cancelling` to go by.
            if (task := asyncio.current_task()) is not None:
                self._tasks[token] = task
        return lambda: self._tasks.pop(token, None)

    async def _cancel_tasks(self) -> None:
        """For the worker. They may be on any loop, and may swallow a cancel."""
        own = asyncio.current_task()
        while tasks := [
            task
            for task in list(self._tasks.values())
            if task is not own and not task.done() and task.get_loop().is_running()
        ]:
            for task in tasks:
                task.get_loop().call_soon_threadsafe(task.cancel)
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.1)

    def _end(self, succeeded: bool) -> None:
        """For the worker. Whatever a stray thread says later is dropped."""
        with self._lock:
            self._total = self._total.model_copy(update={"final": True})
            ends = [_chunk(name, at, complete=True) for name, at in self._lengths.items()]
            self._report(Report(chunks=ends if succeeded else []))
            self._send = lambda report: None

    def _report(self, report: Report) -> None:
        report.attempt = self._total
        self._send(report)


def _chunk(name: str, at: int, complete: bool = False) -> Chunk:
    return Chunk(id=names.EMITTED + name, name=name, at=at, complete=complete)


def current_step() -> RunningStep:
    """The step whose code is running. In any other activity, what it is told is dropped."""
    key = step_key()
    return current.get(lambda: RunningStep(key))()
