"""Reads the body of an HTTP request, within the limits on its size and its time."""

import asyncio

from starlette.requests import Request

from countermand.gateway.callers import HttpError

_SECONDS = 30


async def read_body(request: Request, limit: int) -> bytes:
    too_large = HttpError(413, f"the body is larger than {limit:,} bytes (gateway.max_body_bytes)")
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within {_SECONDS} s") from None
    return bytes(body)
