"""An httpx transport on aiohttp, which gives every request a connection at once.

httpcore costs several times as much for each request, and its pool scans all its connections each
time, which takes seconds when hundreds are open. Here no number of open streams can delay a cancel.
"""

import socket
import ssl
import urllib.request
from collections.abc import AsyncIterator
from functools import lru_cache

import aiohttp
import httpx
from yarl import URL

from countermand.model.errors import describe

FRESH = "countermand.fresh"
"""A request extension: use a new connection. A server may close an idle one as we write to it."""

WRITTEN = "countermand.written"
"""A request extension: a list, which stays empty only if nothing can have been written."""

_IDLE_SECONDS = 2.0
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10)
_NEVER_WRITTEN = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
    aiohttp.NonHttpUrlClientError,
)


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while block := await self._response.content.readany():
                yield block
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise httpx.ReadError(type(error).__name__) from None

    async def aclose(self) -> None:
        # A connection goes back to the pool by itself, once its whole reply has been read.
        self._response.close()


class Connections(httpx.AsyncBaseTransport):
    def __init__(self, tls: ssl.SSLContext) -> None:
        self._sessions = {fresh: _session(tls, fresh) for fresh in (False, True)}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, proxy = _route(request.url)
        written = request.extensions.get(WRITTEN, [])
        written.append(True)
        try:
            response = await self._sessions[bool(request.extensions.get(FRESH))].request(
                request.method,
                url,
                headers=request.headers.multi_items(),
                data=await request.aread() or None,
                allow_redirects=False,
                proxy=proxy,
            )
        except _NEVER_WRITTEN as error:
            written.pop()
            # A proxy's error quotes its URL, which may have a password.
            cause = getattr(error, "os_error", None) or getattr(error, "certificate_error", None)
            raise httpx.ConnectError(describe(cause) if cause else type(error).__name__) from None
        except (aiohttp.ClientError, OSError) as error:
            raise httpx.ReadError(type(error).__name__) from None
        return httpx.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def aclose(self) -> None:
        for session in self._sessions.values():
            await session.close()


def _session(tls: ssl.SSLContext, fresh: bool) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
        ssl=tls,
        limit=0,
        force_close=fresh,
        keepalive_timeout=None if fresh else _IDLE_SECONDS,
        socket_factory=_socket,
    )
    return aiohttp.ClientSession(
        connector=connector,
        timeout=_TIMEOUT,
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        max_field_size=64 * 1024,
    )


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return made


@lru_cache(maxsize=64)
def _route(url: httpx.URL) -> tuple[URL, str | None]:
    return URL(str(url), encoded=True), _proxy(url.scheme, url.netloc)


@lru_cache(maxsize=64)
def _proxy(scheme: str, netloc: bytes) -> str | None:
    """The proxy that the environment names for an origin. Loopback never goes through one."""
    proxies, where = urllib.request.getproxies(), netloc.decode()
    proxy = proxies.get(scheme) or proxies.get("all")
    local = httpx.URL(f"{scheme}://{where}").host in ("localhost", "127.0.0.1", "::1")
    if not proxy or local or urllib.request.proxy_bypass(where):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
