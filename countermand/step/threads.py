"""Knows which threads some code has started and not seen end. No cancel of its task stops those."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

Threads = set[asyncio.Future[Any]]

_tracking: ContextVar[tuple[Threads, ...]] = ContextVar("countermand.threads", default=())
_this_thread = threading.local()
_TO_RETURN = 1.0
"""A thread that goes on for longer with a value is taken to have used it."""


@contextlib.contextmanager
def tracked(threads: Threads) -> Iterator[None]:
    """A synchronous activity and `asyncio.to_thread` both go through `run_in_executor`."""
    loop = asyncio.get_running_loop()
    if "run_in_executor" not in vars(loop):
        vars(loop)["run_in_executor"] = _noting(loop)
    token = _tracking.set((*_tracking.get(), threads))
    try:
        yield
    finally:
        _tracking.reset(token)


class Awaited(asyncio.Future[Any]):
    """What the code that has started a thread waits on. To cancel it leaves the thread running."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop=loop)
        self.is_given_up = False
        self._returned, self._is_dropped = Future[Any](), Future[bool]()
        for each in (self._returned, self._is_dropped):
            each.set_running_or_notify_cancel()  # So that nobody who waits for it can cancel it.
        # Its first callback, and so the last thing to run before the task that waits wakes.
        self.add_done_callback(lambda _: self._is_dropped.set_result(self.is_given_up))

    def cancel(self, msg: Any = None) -> bool:
        """A cancelled task drops even a result that is set, if it has yet to wake for it."""
        self.is_given_up |= not self._is_dropped.done()
        return super().cancel(msg)

    def work(self, func: Callable[..., Any], *args: Any) -> Any:
        _this_thread.awaited, result = self, object()
        try:
            return (result := func(*args))
        finally:
            del _this_thread.awaited
            self._returned.set_result(result)

    def end_as(self, thread: asyncio.Future[Any]) -> None:
        if thread.cancelled():
            self.cancel()
            return
        error = thread.exception()  # Even if it is given up, or asyncio would log it as unseen.
        if self.done():
            return
        if error is None:
            self.set_result(thread.result())
        else:
            self.set_exception(error)

    async def drops(self, value: object) -> bool:
        """Whether the thread now only returns this value, and to code that has stopped waiting."""
        await asyncio.wait([asyncio.wrap_future(self._returned)], timeout=_TO_RETURN)
        is_returned = self._returned.done() and self._returned.result() is value
        return is_returned and await asyncio.wrap_future(self._is_dropped)


def _noting(loop: asyncio.AbstractEventLoop) -> Callable[..., Any]:
    run_in_executor = loop.run_in_executor

    def run(executor: Executor | None, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        if not _tracking.get():
            return run_in_executor(executor, func, *args)
        waited_on = Awaited(loop)
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            func, args = waited_on.work, (func, *args)
        thread = run_in_executor(executor, func, *args)
        for threads in _tracking.get():
            threads.add(thread)
            thread.add_done_callback(threads.discard)
        thread.add_done_callback(waited_on.end_as)
        return waited_on

    return run


def awaited() -> Awaited | None:
    """That of the current thread, if a step's code started its work."""
    return getattr(_this_thread, "awaited", None)


async def outlast(threads: Threads) -> None:
    """Wait for them all, through any cancel."""
    while not all(each.done() for each in threads.copy()):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(threads)
