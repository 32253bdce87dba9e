"""One event loop for each process, in a thread of its own, on which blocking callers' work runs."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from typing import Any, TypeVar

from temporalio.runtime import Runtime, TelemetryConfig

from countermand.model.errors import UsageError

T = TypeVar("T")


class BackgroundLoop:
    def __init__(self) -> None:
        # Not the SDK's default runtime, which a parent process may have made.
        self.runtime = Runtime(telemetry=TelemetryConfig())
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="countermand", daemon=True
        )
        self._thread.start()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Whatever interrupts the caller, such as Ctrl-C, ends the work too."""
        if threading.current_thread() is self._thread:
            work.close()
            raise UsageError("a callback cannot use a sync client, which is waiting for it")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def iterate(self, items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        async def following() -> T | None:
            return await anext(items, None)

        try:
            while self is _current:
                if (item := self.wait(following())) is None:
                    return
                yield item
            raise UsageError("this iterator was begun before a fork; begin another in this process")
        finally:
            if self is _current:
                # Not waited for: the garbage collector may do this in any thread, even the loop's.
                asyncio.run_coroutine_threadsafe(items.aclose(), self._loop)


_current: BackgroundLoop | None = None
_starting = threading.Lock()
_inherited: list[BackgroundLoop | None] = []
"""Never freed: their threads are gone, and their sockets are still the parent's."""


def current() -> BackgroundLoop:
    global _current
    with _starting:
        _current = _current or BackgroundLoop()
        return _current


def _after_fork() -> None:
    global _current, _starting
    _inherited.append(_current)
    _current, _starting = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
