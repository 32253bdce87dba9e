"""The pieces that this process has lately read or written.

Temporal's SDK fetches a task's values within the task's time-out, and before its first heartbeat.
If that takes too long, the next attempt must not have to begin again.
"""

import asyncio
import threading
import time
from collections import OrderedDict

from countermand.model import limits

_SECONDS = 60
_MOST_BYTES = limits.OUTPUT_BYTES


class Recent:
    def __init__(self) -> None:
        self._pieces: OrderedDict[str, tuple[bytes, float]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.RLock()  # One client may serve event loops on several threads.
        self._trim_at = 0.0

    def get(self, name: str) -> bytes | None:
        with self._lock:
            if (content := self.remove(name)) is not None:
                self.add(name, content)
            return content

    def add(self, name: str, content: bytes) -> None:
        with self._lock:
            self.remove(name)
            self._pieces[name] = content, time.monotonic()
            self._bytes += len(content)
            self._trim()

    def remove(self, name: str) -> bytes | None:
        with self._lock:
            content, _ = self._pieces.pop(name, (None, 0))
            self._bytes -= len(content or b"")
            return content

    def _trim(self) -> None:
        with self._lock:
            while self._pieces:
                name, (_, used) = next(iter(self._pieces.items()))
                if self._bytes <= _MOST_BYTES and time.monotonic() - used < _SECONDS:
                    break
                self.remove(name)
            if self._pieces and self._trim_at <= time.monotonic():
                self._trim_at = time.monotonic() + _SECONDS
                asyncio.get_running_loop().call_later(_SECONDS + 1, self._trim)
