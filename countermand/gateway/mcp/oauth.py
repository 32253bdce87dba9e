"""Tells an OAuth host where to get a token for `/mcp`, and with which scopes (RFC 9728)."""

import json
from contextlib import suppress
from urllib.parse import quote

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
        if _acts(body):
            caller.need("agents:run")
        elif not caller.has("agents:run"):
            caller.need("agents:read")

    def challenge(self, status: int) -> dict[str, str]:
        """The headers of a refusal with this status."""
        if self._issuer is None or status not in (401, 403):
            return {}
        where = quote(self._base + PATHS[0], safe="/:[]%")
        asked = f'Bearer resource_metadata="{where}", scope="{" ".join(self._scopes)}"'
        return {"WWW-Authenticate": asked + ', error="insufficient_scope"' * (status == 403)}


def _acts(body: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        match json.loads(body):
            case {"method": "tools/call", "params": {"name": name}}:
                return bool(name != "status")
            case {"method": "tasks/cancel" | "tasks/update"}:
                return True
    return False
