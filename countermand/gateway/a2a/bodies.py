"""Reads a request's body within the gateway's limits."""

import asyncio
import json
import math
from typing import Any

from a2a.utils.errors import ContentTypeNotSupportedError, InvalidRequestError, JSONParseError
from pydantic_core import from_json
from starlette.requests import Request

from countermand.gateway.a2a.context import HttpError

NESTING = 32
_SECONDS = 30


async def read(request: Request, limit: int) -> bytes:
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


def parse(body: bytes, content_type: str) -> dict[str, Any]:
    # The second is what curl says when it is told nothing.
    if content_type and not any(kind in content_type.lower() for kind in ("json", "urlencoded")):
        raise ContentTypeNotSupportedError("Content-Type: send application/json")
    if not body.strip():
        raise JSONParseError("the body is empty; send a JSON object")
    too_deep = InvalidRequestError(f"the body is nested more than {NESTING} levels deep")
    try:
        document = from_json(body.decode(json.detect_encoding(body)), allow_inf_nan=False)
    except UnicodeDecodeError:
        raise JSONParseError("the body is not UTF-8") from None
    except ValueError as error:
        if "recursion" in str(error):
            raise too_deep from None
        raise JSONParseError(f"the body is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidRequestError("the body must be one JSON object; batches are not taken")
    level: list[Any] = [document]
    for _ in range(NESTING):
        values = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
        if any(isinstance(value, float) and math.isinf(value) for value in values):
            raise InvalidRequestError("the body has a number that is too large; send it as text")
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return document
    raise too_deep
