"""A server that is reached by streamable HTTP."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from countermand.agents.mcp import exchange
from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.secrets.credentials import NoCredentials

_SESSION = "mcp-session-id"
_DELETE_SECONDS = 2.0


def never_left(error: BaseException, request: exchange.Exchange) -> bool:
    """No connection was made. After a reply, that would only be of one to resume its stream."""
    no_connection = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
    return no_connection and not request.has_reply


class Endpoint:
    def __init__(self, settings: MCPSettings) -> None:
        self.has_session = False
        self.is_alive = True
        """False once the server has ended the session."""
        self._settings = settings

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        settings, url = self._settings, self._settings.url()
        client = httpx2.AsyncClient(
            headers=settings.all_headers(),
            timeout=httpx2.Timeout(settings.start_timeout, read=None),
            event_hooks={"request": [self._prepare], "response": [self._inspect]},
            trust_env=httpx2.URL(url).host not in ("localhost", "127.0.0.1", "::1"),
        )
        transport = streamable_http_client(
            url,
            http_client=client,
            max_sse_event_size=settings.max_bytes,
            keep_open_on_network_error=True,
        )
        async with client, transport as streams:
            yield streams

    async def _prepare(self, request: httpx2.Request) -> None:
        if request.method == "DELETE":  # The SDK would wait for its answer for ever.
            request.extensions["timeout"] = httpx2.Timeout(_DELETE_SECONDS).as_dict()
        try:
            request.headers.update(await self._settings.user.get())
        except NoCredentials as error:
            exchange.current().fault = str(error)
            raise httpx2.ConnectError(str(error), request=request) from None

    async def _inspect(self, response: httpx2.Response) -> None:
        status, headers = response.status_code, response.headers
        exchange.current().has_reply = True
        if response.request.method != "POST" or status == 202:
            return
        self.has_session |= response.is_success and _SESSION in headers
        self.is_alive &= status != 404 or _SESSION not in response.request.headers
        current, most = exchange.current(), self._settings.max_bytes
        current.status = status
        current.fault = f"the server answered HTTP {status}" if status >= 300 else None
        if (pause := headers.get("retry-after", "")).isdecimal():
            current.retry_after = float(pause)
        if int(headers.get("content-length", 0)) > most:
            current.fault = f"a reply takes more than max_bytes, {most:,}"
            raise httpx2.ReadError("too large", request=response.request)
