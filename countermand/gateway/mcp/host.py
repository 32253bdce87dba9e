"""The host behind one request: who it is, what it can do, and what it is told of an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from countermand.gateway.callers import Caller, HttpError, masked
from countermand.model.errors import TooLate, UsageError, clip
from countermand.model.messages import CLIENT_REQUESTED
from countermand.model.text import plain
from countermand.model.values import Reason

Context = ServerRequestContext[Any, Any]

TASKS = "io.modelcontextprotocol/tasks"
CALLER = "countermand.caller"
"""The key of an HTTP request's Caller in its ASGI scope."""


class Host:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.is_on_stdio = context.request is None
        self.caller: Caller = context.request.scope[CALLER] if context.request else Caller()
        self.is_stateless = context.protocol_version in MODERN_PROTOCOL_VERSIONS
        self._offers = context.session.client_capabilities or types.ClientCapabilities()

    @property
    def by(self) -> str:
        hello = self.context.session.client_params
        return self.caller.by(clip(plain(hello.client_info.name), 200) if hello else None)

    def reason(self, note: str | None = None, code: str = CLIENT_REQUESTED) -> Reason:
        """For a cancel that it asks for."""
        return Reason(code=code, by=self.by, note=note)

    @property
    def has_tasks(self) -> bool:
        return self.is_stateless and TASKS in (self._offers.extensions or {})

    @property
    def can_answer(self) -> bool:
        """Whether it shows forms, and may answer them. A bare `elicitation` means forms."""
        kinds = self._offers.elicitation
        has_forms = kinds is not None and (kinds.form is not None or kinds.url is None)
        return has_forms and self.caller.has("agents:run")


def explain(error: Exception) -> MCPError:
    """The SDK would show a host the text of any exception."""
    if isinstance(error, UsageError | TooLate):
        return MCPError(types.INVALID_PARAMS, str(error))
    code = types.INVALID_REQUEST if isinstance(error, HttpError) else types.INTERNAL_ERROR
    return MCPError(code, str(masked(error)))


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except MCPError:
        raise
    except Exception as error:
        raise explain(error) from None
