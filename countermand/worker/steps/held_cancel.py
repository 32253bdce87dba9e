"""Keeps Temporal's cancel from an attempt that has not shown that it is ready for one.

Most servers send a cancel only in reply to a heartbeat. One with worker commands on sends it
unasked, and the SDK would cut off a step that its run means to wait for.
"""

import asyncio
from collections.abc import Callable
from contextvars import copy_context
from datetime import timedelta

from temporalio import activity


class HeldCancel:
    def __init__(self, is_ready: Callable[[], bool], drain: timedelta) -> None:
        self._is_ready, self._drain = is_ready, drain
        self._context = copy_context()
        self._deliver: Callable[[], object] | None = None
        self._waiting: asyncio.Task[None] | None = None
        self._is_closed = False

    def takes(self, deliver: Callable[[], object]) -> bool:
        if self._is_ready():
            return False
        if not self._is_closed:
            self._deliver = deliver
            self._waiting = asyncio.create_task(self._release_after_drain(), context=self._context)
        return True

    def release(self) -> None:
        if (deliver := self._deliver) is not None:
            self.close()
            deliver()

    def close(self) -> None:
        self._deliver, self._is_closed = None, True
        if self._waiting is not None:
            self._waiting.cancel()

    async def _release_after_drain(self) -> None:
        """The SDK cancels an attempt only once, so it will not do so again to shut down."""
        await activity.wait_for_worker_shutdown()
        await asyncio.sleep(self._drain.total_seconds())
        self.release()
