"""Serves an ASGI app from the running event loop, with no signal handlers and no logging set-up."""

import asyncio
import socket
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from countermand.model.errors import UsageError

_BACKLOG = 4096


class Loopback:
    """`async with Loopback(app) as server:` serves at `server.url`.

    Leaving the block drops every connection, as a crash would. Entering again uses the same port.
    `options` go to `uvicorn.Config`: `lifespan="on"`, `ssl_certfile=` and so on.
    """

    def __init__(
        self, app: ASGIApp, *, host: str = "127.0.0.1", port: int = 0, **options: Any
    ) -> None:
        self.host = host
        self.port = port
        self._app = app
        self._options = {"lifespan": "off", "timeout_keep_alive": 30, **options}
        self._server: uvicorn.Server | None = None

    @property
    def url(self) -> str:
        scheme = "https" if self._options.get("ssl_certfile") else "http"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{scheme}://{host}:{self.port}"

    async def __aenter__(self) -> Self:
        config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            ws="none",
            backlog=_BACKLOG,
            **self._options,
        )
        config.load()
        listener = self._bind()
        self._server = server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        await server.startup([listener])
        return self

    async def __aexit__(self, *_: object) -> None:
        server, self._server = self._server, None
        if server is None:
            return
        for listening in server.servers:
            listening.close()
        state = server.server_state
        # A connection accepted a moment ago is not among them until the loop has turned.
        await asyncio.sleep(0.001)
        while state.connections or state.tasks:
            for connection in list(state.connections):
                connection.transport.abort()
            await asyncio.sleep(0)
            for task in state.tasks:
                task.cancel()
            await asyncio.sleep(0.001)
        await server.lifespan.shutdown()

    def drop(self, scope: Scope) -> None:
        """Break the connection of a request, without a reply or in the middle of one."""
        for connection in self._server.server_state.connections if self._server else ():
            if getattr(connection, "client", None) == scope["client"]:
                connection.transport.abort()

    def _bind(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        # asyncio turns Nagle's algorithm off only where the protocol is named.
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((self.host, self.port))
        except (OSError, OverflowError) as error:
            listener.close()
            raise UsageError(f"cannot listen on {self.url}: {error}; choose another port") from None
        self.port = listener.getsockname()[1]
        return listener

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:
            # uvicorn would log a traceback for each request that was open at the end.
            if self._server is not None:
                raise
