"""Serves the gateway from the running event loop."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator

import uvicorn

from countermand.gateway.a2a.app import Gateway, check_exposure
from countermand.model.errors import UsageError

_DRAIN_SECONDS = 10
_BACKLOG = 2048


@contextlib.asynccontextmanager
async def serving(gateway: Gateway, host: str, port: int) -> AsyncIterator[str]:
    """Gives the URL. At the end streams are closed, and other requests get time to finish."""
    check_exposure(host, gateway.settings.has_auth)
    # The SDK logs a traceback for every bad request, and whole bodies, secrets included.
    logging.getLogger("a2a").setLevel(logging.CRITICAL)
    for name in ("sse_starlette", "uvicorn"):
        logging.getLogger(name).setLevel(logging.WARNING)
    config = uvicorn.Config(
        gateway,
        interface="asgi3",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        backlog=_BACKLOG,
        # Longer than clients and proxies keep a connection, so that no send meets one closing.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    with _bind(host, port) as listener:
        async with gateway.running():
            await server.startup([listener])
            ticking = asyncio.create_task(server.main_loop())
            try:
                yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            finally:
                ticking.cancel()
                gateway.close()
                await server.shutdown()


def _bind(host: str, port: int) -> socket.socket:
    # asyncio turns Nagle's algorithm off only where the protocol is named.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        raise UsageError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from None
    return listener
