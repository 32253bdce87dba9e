"""`/mcp` in the gateway, which has identified the caller and read the body by now."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from mcp import types
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, SUPPORTED_PROTOCOL_VERSIONS
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from countermand.gateway.callers import Caller
from countermand.gateway.mcp.host import CALLER
from countermand.gateway.mcp.oauth import error_response, message_in
from countermand.gateway.mcp.server import ToolServer


class Endpoint:
    def __init__(self, server: ToolServer, max_body_bytes: int) -> None:
        self._calls = server.calls
        self._sessions = StreamableHTTPSessionManager(
            server.sdk, max_request_body_size=max_body_bytes
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # The SDK logs the id of each session, and a traceback for a bad request.
        logging.getLogger("mcp").setLevel(logging.ERROR)
        started = asyncio.Event()

        async def keep_sessions() -> None:
            async with self._sessions.run():
                started.set()
                await asyncio.Future()

        # In a task of its own, because the SDK's task group cancels whichever task it is in.
        keeping = asyncio.create_task(keep_sessions())
        await started.wait()
        try:
            yield
        finally:
            try:
                await self._calls.finish()
            finally:
                keeping.cancel()
                await asyncio.wait([keeping])

    def close(self) -> None:
        """Make each call return the Outcome so far. Its run goes on."""
        self._calls.closing.set()

    async def serve(
        self, caller: Caller, body: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        message = message_in(body)
        if fault := _version_fault(Headers(scope=scope).get("mcp-protocol-version"), message):
            await error_response(message, fault, 400)(scope, receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            if unread:
                return unread.pop()
            if scope["method"] != "GET":
                return await receive()
            # A session's own stream has no end, and would keep the gateway from stopping.
            ends = [asyncio.ensure_future(end) for end in (receive(), self._calls.closing.wait())]
            try:
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for end in ends:
                    end.cancel()
            return {"type": "http.disconnect"}

        # The SDK keeps a session for the `user` that opened it.
        owner = AccessToken(token="", client_id=caller.principal or "", scopes=[])
        known = {**scope, CALLER: caller, "user": AuthenticatedUser(owner)}
        await self._sessions.handle_request(known, replay, send)


def _version_fault(header: str | None, message: Any) -> dict[str, Any] | None:
    """The SDK picks the era by the header alone, and checks it only in a POST of the new era."""
    match message:
        case {
            "id": _,
            "method": method,
            "params": {"_meta": {types.PROTOCOL_VERSION_META_KEY: own}},
        }:
            is_old = header in (None, *HANDSHAKE_PROTOCOL_VERSIONS)
            if is_old and method != "initialize" and own != header:
                problem = "the header MCP-Protocol-Version must have the version that _meta has"
                return {"code": types.HEADER_MISMATCH, "message": problem}
        case None if header not in (None, *SUPPORTED_PROTOCOL_VERSIONS):
            return {
                "code": types.UNSUPPORTED_PROTOCOL_VERSION,
                "message": "Unsupported protocol version",
                "data": {"supported": SUPPORTED_PROTOCOL_VERSIONS, "requested": header},
            }
    return None
