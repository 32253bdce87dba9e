"""A server that is reached by streamable HTTP."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.user_credentials import NoCredentials


class Endpoint:
    def __init__(self, settings: MCPSettings) -> None:
        self.status = 200
        """Of the reply to the latest request. The SDK's errors do not tell it."""
        self._settings = settings
        self._too_large = False
        self._refusal: str | None = None

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        settings, url = self._settings, str(self._settings.mcp)
        client = httpx2.AsyncClient(
            headers=settings.all_headers(),
            timeout=httpx2.Timeout(settings.start_timeout, read=None),
            event_hooks={"request": [self._authorize], "response": [self._inspect]},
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

    @property
    def fault(self) -> str | None:
        if self._refusal is not None:
            return self._refusal
        if self._too_large:
            return f"a reply takes more than max_bytes, {self._settings.max_bytes:,}"
        return f"the server answered HTTP {self.status}" if self.status >= 300 else None

    async def _authorize(self, request: httpx2.Request) -> None:
        self._refusal = None
        try:
            request.headers.update(await self._settings.user.get())
        except NoCredentials as error:
            self._refusal = str(error)
            raise httpx2.ConnectError(self._refusal, request=request) from None

    async def _inspect(self, response: httpx2.Response) -> None:
        if response.request.method == "POST" and response.status_code != 202:
            self.status = response.status_code
            self._too_large = (
                int(response.headers.get("content-length", 0)) > self._settings.max_bytes
            )
            if self._too_large:
                raise httpx2.ReadError("too large", request=response.request)
