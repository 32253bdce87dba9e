"""The limits on how often something may happen, which MCP asks of a server."""

import time
from collections import Counter


class Rate:
    """At most `most` for each key, in each period of `seconds`."""

    def __init__(self, most: int, seconds: float) -> None:
        self.most = most
        self._seconds = seconds
        self._until = 0.0
        self._counts = Counter[str | None]()

    def allows(self, key: str | None = None) -> bool:
        if (now := time.monotonic()) >= self._until:
            self._until = now + self._seconds
            self._counts.clear()
        self._counts[key] += 1
        return self._counts[key] <= self.most
