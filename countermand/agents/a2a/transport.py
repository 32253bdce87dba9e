"""An httpx transport that gives every request a connection of its own, at once.

httpcore's pool scans all its connections for each request, which takes seconds when hundreds are
open, and makes requests queue once it is full. Here a request takes the connection that was idle
last, or a new one, so no number of open streams can delay a cancel.
"""

import asyncio
import socket
import ssl
import time
import urllib.request
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable

import httpx

FRESH = "countermand.fresh"
"""A request extension: use a new connection. A server may close an idle one as we write to it."""

_IDLE_SECONDS = 2.0
_ONE = httpx.Limits(max_connections=1, keepalive_expiry=2 * _IDLE_SECONDS)

_Origin = tuple[str, str]


class _Body(httpx.AsyncByteStream):
    """Tells `done` whether its connection can be used again.

    A cancel that lands while httpcore closes a response leaves the connection busy for good, and
    the next request on it would wait for ever.
    """

    def __init__(
        self, stream: httpx.AsyncByteStream, done: Callable[[bool], Awaitable[None]]
    ) -> None:
        self._stream = stream
        self._done = done
        self._whole = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for block in self._stream:
            yield block
        self._whole = True

    async def aclose(self) -> None:
        reusable = False
        try:
            await self._stream.aclose()
            reusable = self._whole
        finally:
            await self._done(reusable)


class Connections(httpx.AsyncBaseTransport):
    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._idle: dict[_Origin, deque[tuple[float, httpx.AsyncHTTPTransport]]]
        self._idle = defaultdict(deque)
        self._proxies: dict[_Origin, str | None] = {}
        self._reaper: asyncio.Task[None] | None = None
        self._closed = False

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        origin = request.url.scheme, request.url.netloc.decode()
        idle = self._idle[origin]
        line = idle.pop()[1] if idle and not request.extensions.get(FRESH) else self._new(origin)
        try:
            response = await line.handle_async_request(request)
        except BaseException:
            await line.aclose()
            raise

        async def release(reusable: bool) -> None:
            if self._closed or not reusable:
                await line.aclose()
                return
            idle.append((time.monotonic(), line))
            if self._reaper is None or self._reaper.done():
                self._reaper = asyncio.create_task(self._reap())

        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _Body(response.stream, release)
        return response

    def _new(self, origin: _Origin) -> httpx.AsyncHTTPTransport:
        if origin not in self._proxies:
            self._proxies[origin] = _proxy(*origin)
        return httpx.AsyncHTTPTransport(
            verify=self._tls,
            limits=_ONE,
            proxy=self._proxies[origin],
            socket_options=[(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)],
        )

    async def _reap(self) -> None:
        while any(self._idle.values()):
            await asyncio.sleep(_IDLE_SECONDS / 2)
            await self._close_idle(time.monotonic() - _IDLE_SECONDS)

    async def _close_idle(self, before: float) -> None:
        for idle in list(self._idle.values()):
            while idle and idle[0][0] <= before:
                await idle.popleft()[1].aclose()

    async def aclose(self) -> None:
        self._closed = True
        if self._reaper:
            self._reaper.cancel()
            await asyncio.wait([self._reaper])
        await self._close_idle(float("inf"))


def _proxy(scheme: str, netloc: str) -> str | None:
    """The proxy that the environment names for an origin. Loopback never goes through one."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    local = httpx.URL(f"{scheme}://{netloc}").host in ("localhost", "127.0.0.1", "::1")
    if not proxy or local or urllib.request.proxy_bypass(netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
