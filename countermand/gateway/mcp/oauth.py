"""Refuses requests to `/mcp`, and tells an OAuth host where to get which token (RFC 9728)."""

import json
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from starlette.responses import Response

from countermand.gateway.callers import Caller, HttpError
from countermand.settings.gateway import GatewaySettings

_WELL_KNOWN = "/.well-known/oauth-protected-resource"
PATHS = (f"{_WELL_KNOWN}/mcp", _WELL_KNOWN)


class ProtectedResource:
    """`/mcp`, as a request that was sent to `base` sees it. It needs `gateway.jwt.issuer`."""

    def __init__(self, settings: GatewaySettings, base: str) -> None:
        self._base = settings.url or base.rstrip("/")
        self._issuer = settings.jwt.issuer if settings.jwt else None
        prefix = settings.jwt.scope_prefix if settings.jwt else ""
        self._scopes = [f"{prefix}agents:run", f"{prefix}agents:read"]

    def metadata(self) -> dict[str, object]:
        if self._issuer is None:
            raise HttpError(404, "this gateway names no issuer of tokens; set gateway.jwt.issuer")
        return {
            "resource": f"{self._base}/mcp",
            "authorization_servers": [self._issuer],
            "scopes_supported": self._scopes,
            "bearer_methods_supported": ["header"],
        }

    def check_scope(self, caller: Caller, body: bytes) -> None:
        """A host asks its user for a wider token only on HTTP 403, and not on a tool's error."""
        if self._issuer is None:
            return
        if _acts(message_in(body)):
            caller.need("agents:run")
        elif not caller.has("agents:run"):
            caller.need("agents:read")

    def refusal(self, error: HttpError, body: bytes) -> Response:
        """MCP has retired the codes from -32000, which A2A's refusals have."""
        fault = {"code": -32603 if error.status >= 500 else -32600, "message": str(error)}
        headers = error.headers | self._challenge(error.status)
        return error_response(message_in(body), fault, error.status, headers)

    def _challenge(self, status: int) -> dict[str, str]:
        if self._issuer is None or status not in (401, 403):
            return {}
        where = quote(self._base + PATHS[0], safe="/:[]%")
        asked = f'Bearer resource_metadata="{where}", scope="{" ".join(self._scopes)}"'
        return {"WWW-Authenticate": asked + ', error="insufficient_scope"' * (status == 403)}


def message_in(body: bytes) -> Any:
    """None if it is not JSON, which the SDK will say."""
    with suppress(ValueError, RecursionError):
        return json.loads(body)
    return None


def error_response(
    request: Any, error: dict[str, Any], status: int, headers: dict[str, str] | None = None
) -> Response:
    id = request.get("id") if isinstance(request, dict) and "method" in request else None
    reply = {"jsonrpc": "2.0", "id": id if type(id) in (str, int) else None, "error": error}
    return Response(json.dumps(reply), status, headers, "application/json")


def _acts(message: Any) -> bool:
    match message:
        case {"method": "tools/call", "params": {"name": name}}:
            return bool(name != "status")
        case {"method": "tasks/cancel" | "tasks/update"}:
            return True
    return False
