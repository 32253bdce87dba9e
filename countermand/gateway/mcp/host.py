"""The host behind one request: who it is, and what it can do."""

from typing import Any

from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from countermand.gateway.callers import Caller
from countermand.model.errors import clip
from countermand.model.text import plain

Context = ServerRequestContext[Any, Any]

TASKS = "io.modelcontextprotocol/tasks"
CALLER = "countermand.caller"
"""The key of an HTTP request's Caller in its ASGI scope."""

_ON_STDIO = Caller(None, frozenset({"agents:read", "agents:run"}))


class Host:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.is_on_stdio = context.request is None
        self.caller: Caller = context.request.scope[CALLER] if context.request else _ON_STDIO
        self.is_stateless = context.protocol_version in MODERN_PROTOCOL_VERSIONS
        self._offers = context.session.client_capabilities or types.ClientCapabilities()

    @property
    def by(self) -> str:
        """For the audit trail. Nothing that an authenticated caller claims can change it."""
        hello = self.context.session.client_params
        claimed = clip(plain(hello.client_info.name), 200) if hello else None
        return self.caller.principal or self.caller.alias or claimed or "anonymous"

    @property
    def has_tasks(self) -> bool:
        return self.is_stateless and TASKS in (self._offers.extensions or {})

    @property
    def can_answer(self) -> bool:
        """Whether it shows forms, and may answer them. A bare `elicitation` means forms."""
        kinds = self._offers.elicitation
        has_forms = kinds is not None and (kinds.form is not None or kinds.url is None)
        return has_forms and self.caller.has("agents:run")
