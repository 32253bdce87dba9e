"""Knows which threads some code has started and not seen end. No cancel of its task stops those."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar
from types import FrameType
from typing import Any

Threads = set[asyncio.Future[Any]]

_tracking: ContextVar[tuple[Threads, ...]] = ContextVar("countermand.threads", default=())
_this_thread = threading.local()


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


class _Awaited(asyncio.Future[Any]):
    """What the code that has started a thread waits on. To cancel it leaves the thread running."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop=loop)
        self.is_given_up = False
        self._is_taken: Future[bool] = Future()
        # Its first callback, and so the last thing to run before the task that waits wakes.
        self.add_done_callback(lambda _: self._is_taken.set_result(not self.is_given_up))

    def cancel(self, msg: Any = None) -> bool:
        """A cancelled task drops even a result that is set, if it has yet to wake for it."""
        self.is_given_up |= not self._is_taken.done()
        return super().cancel(msg)

    def work(self, func: Callable[..., Any], *args: Any) -> Any:
        _this_thread.awaited = self
        try:
            return func(*args)
        finally:
            del _this_thread.awaited

    def end_as(self, thread: asyncio.Future[Any]) -> None:
        if thread.cancelled():
            self.cancel()
        elif (error := thread.exception()) is None:
            self._offer(thread.result())
        elif not self.done():
            self.set_exception(error)

    def hand_over(self, result: Any) -> bool:
        """From the thread, ahead of its end. Says whether the code that waited has got it."""
        self.get_loop().call_soon_threadsafe(self._offer, result)
        return self._is_taken.result()

    def _offer(self, result: Any) -> None:
        if not self.done():
            self.set_result(result)


def _noting(loop: asyncio.AbstractEventLoop) -> Callable[..., Any]:
    run_in_executor = loop.run_in_executor

    def run(executor: Executor | None, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        if not _tracking.get():
            return run_in_executor(executor, func, *args)
        awaited = _Awaited(loop)
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            func, args = awaited.work, (func, *args)
        thread = run_in_executor(executor, func, *args)
        for threads in _tracking.get():
            threads.add(thread)
            thread.add_done_callback(threads.discard)
        thread.add_done_callback(awaited.end_as)
        return awaited

    return run


def given_up() -> Callable[[], bool]:
    """Says, in any thread, whether the code that started this one's work has stopped waiting."""
    awaited = getattr(_this_thread, "awaited", None)
    return lambda: awaited is not None and awaited.is_given_up


def way_back(frame: FrameType | None) -> Callable[[Any], bool] | None:
    """If this frame is all the work of its thread: `_Awaited.hand_over`, for what it returns."""
    caller = frame and frame.f_back
    is_all = caller is not None and caller.f_code is _Awaited.work.__code__
    return _this_thread.awaited.hand_over if is_all else None


async def outlast(threads: Threads) -> None:
    """Wait for them all, through any cancel."""
    while not all(each.done() for each in threads.copy()):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(threads)
