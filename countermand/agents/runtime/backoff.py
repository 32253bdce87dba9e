"""Keeps all of a worker's requests away from an agent that has asked for fewer."""

import asyncio
from time import monotonic

_FIRST, _LONGEST = 0.25, 8.0


class Backoff:
    def __init__(self) -> None:
        self._asked_until = self._until = 0.0
        self._pause = 0.0
        self._since: float | None = None

    def refused(self, retry_after: float | None) -> None:
        now = monotonic()
        if now >= self._until:  # Requests that were on their way together count once.
            self._pause = min(max(2 * self._pause, _FIRST), _LONGEST)
        self._since = self._since or now
        self._asked_until = max(self._asked_until, now + (retry_after or 0))
        self._until = max(self._until, self._asked_until, now + self._pause)

    def served(self) -> None:
        if monotonic() >= self._until:
            self._pause, self._since = 0, None

    def remaining(self, urgent: bool = False) -> float:
        """What is `urgent`, as a cancel is, waits only for as long as the agent asked."""
        return max((self._asked_until if urgent else self._until) - monotonic(), 0)

    def lasts_over(self, seconds: float) -> bool:
        return self._since is not None and self._until - self._since > seconds

    async def wait(self, urgent: bool = False) -> None:
        while seconds := self.remaining(urgent):
            await asyncio.sleep(seconds)
