"""Knows which threads some code has started and not seen end. No cancel of its task stops those."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

Threads = set[asyncio.Future[Any]]

_tracking: ContextVar[tuple[Threads, ...]] = ContextVar("countermand.threads", default=())
_this_thread = threading.local()


@contextlib.contextmanager
def tracked(threads: Threads) -> Iterator[None]:
    """A synchronous activity and `asyncio.to_thread` both go through `run_in_executor`."""
    loop = asyncio.get_running_loop()
    if "run_in_executor" not in vars(loop):
        vars(loop)["run_in_executor"] = _noting(loop.run_in_executor)
    token = _tracking.set((*_tracking.get(), threads))
    try:
        yield
    finally:
        _tracking.reset(token)


def _noting(run_in_executor: Callable[..., asyncio.Future[Any]]) -> Callable[..., Any]:
    def run(executor: Executor | None, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        if not _tracking.get():
            return run_in_executor(executor, func, *args)
        awaited: list[asyncio.Future[Any]] = []

        def work(*args: Any) -> Any:
            _this_thread.awaited = awaited
            try:
                return func(*args)
            finally:
                del _this_thread.awaited

        is_thread = executor is None or isinstance(executor, ThreadPoolExecutor)
        thread = run_in_executor(executor, work if is_thread else func, *args)
        for threads in _tracking.get():
            threads.add(thread)
            thread.add_done_callback(threads.discard)
        # Whoever stopped waiting will not look at its error, and asyncio would log that.
        thread.add_done_callback(lambda done: done.cancelled() or done.exception())
        awaited.append(asyncio.shield(thread))
        return awaited[0]

    return run


def given_up() -> Callable[[], bool]:
    """Says, in any thread, whether the code that started this one's work has stopped waiting."""
    awaited = getattr(_this_thread, "awaited", ())
    return lambda: any(each.cancelled() for each in awaited)


async def outlast(threads: Threads) -> None:
    """Wait for them all, through any cancel."""
    while threads:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(threads)
