"""Knows which threads some code has started and not seen end. No cancel of its task stops those."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

Threads = set[asyncio.Future[Any]]

_tracking: ContextVar[tuple[Threads, ...]] = ContextVar("countermand.threads", default=())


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
    def run(*arguments: Any) -> asyncio.Future[Any]:
        thread = run_in_executor(*arguments)
        for threads in _tracking.get():
            threads.add(thread)
            thread.add_done_callback(threads.discard)
        return asyncio.shield(thread) if _tracking.get() else thread

    return run


async def outlast(threads: Threads) -> None:
    """Wait for them all, through any cancel."""
    while threads:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(threads)
