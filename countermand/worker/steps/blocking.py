"""Lets a function that is not async wait for a coroutine, wherever it is called.

Agents often call such a tool straight from async code. To block there would hold up the worker's
event loop, and with it the very undo or answer that the tool waits for. So the tasks of a step run
under greenback, with which plain code can give way to the loop.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import greenback

T = TypeVar("T")

_gives_way = contextvars.ContextVar("countermand.gives-way", default=False)


def wait(work: Coroutine[Any, Any, T]) -> T:
    """A cancel of the caller's task is raised only once `work` has ended."""
    if greenback.has_portal():
        return greenback.await_(_to_its_end(work))
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, asyncio.run, work).result()


async def _to_its_end(work: Coroutine[Any, Any, T]) -> T:
    task, caller = asyncio.create_task(work), asyncio.current_task()
    assert caller is not None
    was_cancelled = False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            was_cancelled = True
    if was_cancelled:  # As in any plain code, the cancel lands at the caller's next `await`.
        caller.uncancel()
        caller.cancel()
    return task.result()


async def giving_way(body: Callable[[], Awaitable[T]]) -> T:
    """Run `body` so that `wait` blocks neither its task nor any that it starts."""
    loop = asyncio.get_running_loop()
    if not isinstance(earlier := loop.get_task_factory(), _Factory):
        loop.set_task_factory(_Factory(earlier))
    _gives_way.set(True)
    return await greenback.with_portal_run(body)


class _Factory:
    def __init__(self, earlier: Any) -> None:
        self._earlier = earlier

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, /, **options: Any) -> Any:
        if self._earlier is None:
            task = asyncio.Task(work, loop=loop, **options)
        else:
            task = self._earlier(loop, work, **options)
        if _gives_way.get() and not task.done():
            greenback.bestow_portal(task)
        return task
