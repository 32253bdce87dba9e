"""Cuts a reply's body into documents. Proxies change the framing, and misname it too."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import httpx
from httpx_sse import EventSource

_EVENT_STREAM = {"content-type": "text/event-stream"}
_SSE_STARTS = (b"data:", b"event:", b"id:", b"retry:", b":")
_BLANK = b"\xef\xbb\xbf\x1e \t\r\n"


async def texts(body: AsyncIterator[bytes], streams: bool) -> AsyncGenerator[str, None]:
    """Server-sent events, one JSON object on each line, or one document."""
    start = b""
    while len(start) < len(b"event:") and (block := await anext(body, None)) is not None:
        start = (start + block).lstrip(_BLANK)

    async def whole() -> AsyncIterator[bytes]:
        yield start
        async for block in body:
            yield block

    if start.startswith(_SSE_STARTS):
        source = EventSource(httpx.Response(200, headers=_EVENT_STREAM, content=whole()))
        async with aclosing(source.aiter_sse()) as events:
            async for event in events:
                yield event.data
        return
    pending = bytearray()
    async for block in whole():
        searched = len(pending)
        pending += block
        while streams and (end := pending.find(b"\n", searched)) >= 0:
            line = bytes(pending[:end]).strip(_BLANK)
            if streams := not line or (line.startswith(b"{") and line.endswith(b"}")):
                yield line.decode(errors="replace")
                del pending[: end + 1]
                searched = 0
    yield pending.decode(errors="replace")
