"""Finds the era that a server speaks."""

from contextlib import suppress

from mcp import ClientSession, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import ValidationError

from countermand.agents.mcp.exchange import current
from countermand.agents.runtime.json_values import fields
from countermand.model.errors import Unavailable

OLD, NEW = "2025-11-25", "2026-07-28"
_PASSING = (408, 429, 502, 503, 504)
"""These say nothing of the era, and a wrong guess would be remembered."""


async def negotiate(session: ClientSession, wanted: str | None, was_old: bool) -> None:
    if wanted == OLD:
        await session.initialize()
    elif wanted is None and was_old:
        with suppress(MCPError):
            await session.initialize()
    if wanted is None and session.protocol_version is None and not await _is_new(session):
        try:
            await session.initialize()
        except MCPError as error:
            # A slow server may have taken the first request after all, and chosen its era.
            if error.code != types.UNSUPPORTED_PROTOCOL_VERSION:
                raise
    while session.protocol_version is None:
        try:
            await session.discover()
        except MCPError as error:  # The SDK's own time limit is shorter than `start_timeout`.
            if error.code != types.REQUEST_TIMEOUT:
                raise


async def _is_new(session: ClientSession) -> bool:
    try:
        await session.discover()
    except (ValidationError, RuntimeError):
        return False
    except MCPError as error:
        is_cut_off = isinstance(error, ConnectionClosedError) and error.__cause__ is not None
        if is_cut_off or current().status in _PASSING:
            raise
        offered = fields(error.data).get("supported")
        is_modern = error.code == types.UNSUPPORTED_PROTOCOL_VERSION and isinstance(offered, list)
        if is_modern and not any(each in HANDSHAKE_PROTOCOL_VERSIONS for each in offered or ()):
            current().fault = None
            raise Unavailable(f"the server speaks only MCP {offered}") from None
        return False
    return True
