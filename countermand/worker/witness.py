"""A worker's answers to `saga/unseen.py`: whether an attempt is over."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from temporalio import activity

from countermand.agents.processes import worker_records
from countermand.model import names

_REMEMBERED = 10_000


class Witness:
    def __init__(self) -> None:
        self._running: dict[object, str] = {}
        self._left_running: list[tuple[str, Callable[[], bool]]] = []
        self._called_ended: dict[str, None] = {}

    @contextlib.contextmanager
    def attempt_at(self, key: str, goes_on: Callable[[], bool]) -> Iterator[None]:
        """Once it has returned, `goes_on` says whether a thread or a command of it does."""
        self._running[attempt := object()] = key
        try:
            yield
        finally:
            del self._running[attempt]
            if goes_on():
                self._left_running = [each for each in self._left_running if each[1]()]
                self._left_running.append((key, goes_on))

    def has_called_ended(self, key: str) -> bool:
        """If so, an attempt that it had taken, and has only now come to, must not begin."""
        return key in self._called_ended

    @activity.defn(name=names.ENDED_ATTEMPTS)
    async def ended(self, keys: list[str]) -> list[str]:
        """Those of these steps at which this worker has no attempt."""
        busy = {*self._running.values(), *(key for key, goes_on in self._left_running if goes_on())}
        ended = [key for key in keys if key not in busy]
        kept = [*self._called_ended][-_REMEMBERED:]
        self._called_ended = dict.fromkeys(kept + ended)
        return ended


@activity.defn(name=names.IS_GONE)
async def process_is_gone(process: str) -> bool:
    return await asyncio.to_thread(worker_records.is_gone, process)
