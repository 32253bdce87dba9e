"""One request and its reply. The SDK carries a request's context to all that it does for it."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from countermand.agents.mcp.status import Status

_SDK_LOGGERS = (
    *("client", "httpx2", "mcp.client.streamable_http"),
    *("mcp.shared.dispatcher", "mcp.shared.jsonrpc_dispatcher"),
)


@dataclass
class Exchange:
    caller: Status | None = None
    """That of the call which made the request."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: int = 200
    """Over HTTP. The SDK's errors do not tell it."""
    has_reply: bool = False
    """Over HTTP, the head of one has come."""
    fault: str | None = None
    retry_after: float = 0


_current: ContextVar[Exchange | None] = ContextVar("countermand.mcp-exchange", default=None)


def current() -> Exchange:
    return _current.get() or Exchange()


@contextmanager
def during(exchange: Exchange) -> Iterator[Exchange]:
    """The SDK logs what a server sent, and the id of each session, so ours are left out."""
    for name in _SDK_LOGGERS:
        logging.getLogger(name).addFilter(_is_anothers)
    token = _current.set(exchange)
    try:
        yield exchange
    finally:
        _current.reset(token)


def _is_anothers(record: logging.LogRecord) -> bool:
    return _current.get() is None
