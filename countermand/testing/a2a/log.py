"""A simulated agent's own record of what it did, which tests wait on and judge by."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from countermand.model.errors import UsageError

Kind = Literal[
    # Requests, as they arrive. `denied` is one without the right token, header or query.
    "card",
    "send",
    "get",
    "cancel",
    "list",
    "denied",
    "throttled",
    # A task's life. `stopped` is the true end of its work, whatever state it shows.
    "started",
    "replied",
    "chunk",
    "asked",
    "answered",
    "disconnected",
    "completed",
    "canceled",
    "failed",
    "stopped",
]


@dataclass(frozen=True, slots=True)
class Entry:
    time: float
    """Unix time."""
    kind: Kind
    task_id: str | None
    message: str
    """The text of the message that started the task."""
    detail: Any
    """The metadata of a `send` or a `cancel`; the text of a `chunk` or an answer."""


class Log:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._listeners: dict[Kind, set[Callable[[Entry], None]]] = {
            k: set() for k in get_args(Kind)
        }

    def add(
        self, kind: Kind, task_id: str | None = None, message: str = "", detail: Any = None
    ) -> None:
        entry = Entry(time.time(), kind, task_id, message, detail)
        self.entries.append(entry)
        for listener in self._listeners[kind]:
            listener(entry)

    def select(self, kind: Kind, containing: str) -> list[Entry]:
        if kind not in self._listeners:
            raise UsageError(f"the log has no kind {kind!r}; use {', '.join(self._listeners)}")
        return [e for e in self.entries if e.kind == kind and containing in e.message]

    async def wait(self, kind: Kind, count: int, containing: str, timeout: float) -> list[Entry]:
        found = self.select(kind, containing)
        enough = asyncio.Event()

        def listener(entry: Entry) -> None:
            if containing in entry.message:
                found.append(entry)
            if len(found) >= count:
                enough.set()

        self._listeners[kind].add(listener)
        try:
            async with asyncio.timeout(timeout):
                if len(found) < count:
                    await enough.wait()
        except TimeoutError:
            raise TimeoutError(
                f"after {timeout:g} s the agent had logged {len(found)} of {count} {kind!r}; "
                f"its log holds {dict(Counter(entry.kind for entry in self.entries))}"
            ) from None
        finally:
            self._listeners[kind].discard(listener)
        return found
