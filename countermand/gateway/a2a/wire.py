"""Hands a request to a2a-sdk's routes, and finishes what they reply."""

import hashlib
import json
import math
import re
from collections.abc import AsyncIterator, Callable
from typing import Any

from a2a.server.context import ServerCallContext
from a2a.server.routes import (
    DefaultServerCallContextBuilder,
    create_jsonrpc_routes,
    create_rest_routes,
)
from a2a.utils.error_handlers import build_error_details, build_rest_error_payload
from a2a.utils.errors import (
    JSON_RPC_ERROR_CODE_MAP,
    A2AError,
    ContentTypeNotSupportedError,
    InvalidRequestError,
    JSONParseError,
    MethodNotFoundError,
    VersionNotSupportedError,
)
from pydantic_core import from_json
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Message

from countermand.agents.a2a.wire import Json
from countermand.client.client import Client
from countermand.gateway.a2a import dialects
from countermand.gateway.a2a.cards import EXTENSION, Card
from countermand.gateway.a2a.context import RequestContext, encode
from countermand.gateway.a2a.handler import Handler
from countermand.gateway.callers import HttpError
from countermand.model.errors import clip

_NESTING = 32
_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    405: "UNIMPLEMENTED",
    408: "DEADLINE_EXCEEDED",
    409: "ABORTED",
    413: "RESOURCE_EXHAUSTED",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}


class _Contexts(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        context = super().build(request)
        context.state["exchange"] = request.scope["exchange"]
        return context


class Wire:
    def __init__(self, client: Client) -> None:
        handler, contexts = Handler(client), _Contexts()
        [self._rpc] = create_jsonrpc_routes(handler, "/", contexts, enable_v0_3_compat=True)
        # The last is a mount that would take any first segment for a tenant.
        self._rest = [r for r in create_rest_routes(handler, contexts) if isinstance(r, Route)]

    async def reply(
        self, request: Request, path: str, body: bytes, exchange: RequestContext
    ) -> Response:
        """`path` is what follows the agent's own."""
        document: Json = {}
        rpc = is_rpc(path)
        try:
            route, found = self._route(request, path)
            if rpc or body.strip() or path.startswith("/message:"):
                document = parse(body, request.headers.get("content-type", ""))
            _check_version(request)
            if rpc:
                document = dialects.normal(document, path, exchange)
            else:
                exchange.params = document
            response = await route.endpoint(_rewritten(request, found, document, exchange))
            response = await _finished(response, str(document.get("method")), exchange)
        except (A2AError, HttpError) as error:
            response = failure(error, rpc, dialects.request_id(document))
        for header in ("a2a-extensions", "x-a2a-extensions"):
            if EXTENSION in request.headers.get(header, ""):
                response.headers[header] = EXTENSION
        return response

    def _route(self, request: Request, path: str) -> tuple[Route, Json]:
        if is_rpc(path):
            if request.method != "POST":
                raise HttpError(
                    405, "send JSON-RPC here by POST, or get .well-known/agent-card.json"
                )
            return self._rpc, {}
        scope = {"type": "http", "method": request.method, "path": path}
        for route in self._rest:
            match, found = route.matches(scope)
            if match == Match.FULL:
                return route, dict(found)
        raise MethodNotFoundError(f"A2A has no {request.method} {clip(path, 100)}")


def parse(body: bytes, content_type: str) -> dict[str, Any]:
    # The second is what curl says when it is told nothing.
    if content_type and not any(kind in content_type.lower() for kind in ("json", "urlencoded")):
        raise ContentTypeNotSupportedError("Content-Type: send application/json")
    if not body.strip():
        raise JSONParseError("the body is empty; send a JSON object")
    too_deep = InvalidRequestError(f"the body is nested more than {_NESTING} levels deep")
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
    for _ in range(_NESTING):
        values = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
        if any(isinstance(value, float) and math.isinf(value) for value in values):
            raise InvalidRequestError("the body has a number that is too large; send it as text")
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return document
    raise too_deep


def is_rpc(path: str) -> bool:
    return path in ("", "/") or path in dialects.AGNO


def failure(error: A2AError | HttpError, rpc: bool, id: str | int | None = None) -> Response:
    """An error in the words of JSON-RPC, or else of HTTP+JSON."""
    document: Json
    if isinstance(error, A2AError):
        if not rpc:
            # HTTP+JSON has no parse error, and the SDK would make it a 500.
            unread = isinstance(error, JSONParseError)
            document = build_rest_error_payload(
                InvalidRequestError(str(error)) if unread else error
            )
            if isinstance(error, ContentTypeNotSupportedError):
                document["error"]["code"] = 415
            return json_response(document, document["error"]["code"])
        code, details = JSON_RPC_ERROR_CODE_MAP[type(error)], build_error_details(error)
        document = {"code": code, "message": str(error), "data": details}
        return json_response({"jsonrpc": "2.0", "id": id, "error": document})
    status = error.status
    if rpc:
        code = -32603 if status >= 500 else -32000 if status in (401, 403, 429) else -32600
        document = {"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": str(error)}}
    else:
        document = {"error": {"code": status, "status": _STATUSES[status], "message": str(error)}}
    response = json_response(document, status)
    response.headers.update(error.headers)
    return response


def card_response(request: Request, card: Card, url: str) -> Response:
    response = json_response(card.at(url, strict=_version(request).startswith("1")))
    tag = f'"{hashlib.sha256(response.body).hexdigest()[:32]}"'
    if request.headers.get("if-none-match") == tag:
        response = Response(status_code=304)
    response.headers.update({"ETag": tag, "Cache-Control": "max-age=60", "Vary": "A2A-Version"})
    return response


def json_response(document: Any, status: int = 200) -> Response:
    return Response(encode(document), status, media_type="application/json")


def _version(request: Request) -> str:
    return request.headers.get("a2a-version") or request.query_params.get("A2A-Version", "")


def _check_version(request: Request) -> None:
    if not re.fullmatch(r"((1(\.\d+)?|0\.3)(\.\d+)?)?", _version(request).strip()):
        raise VersionNotSupportedError("A2A-Version: use 1.0 or 0.3")


def _rewritten(request: Request, found: Json, document: Json, exchange: RequestContext) -> Request:
    """A method or a path says which version it is of, so no caller fails for want of a header."""
    scope = {**request.scope, **found, "exchange": exchange}
    MutableHeaders(scope=scope)["a2a-version"] = "0.3" if exchange.old else "1.0"

    async def receive() -> Message:
        return {"type": "http.request", "body": encode(document)}

    return Request(scope, receive)


async def _finished(response: Response, method: str, exchange: RequestContext) -> Response:
    def finish(text: str | bytes) -> bytes:
        document = exchange.restore(text)
        if isinstance(error := document.get("error"), dict):
            _tidy(error)
        elif exchange.old and isinstance(document.get("result"), dict):
            dialects.finish(document["result"], method, exchange)
        return encode(document)

    if isinstance(response, EventSourceResponse):
        # The 0.3 routes would send a 200 before the handler has had its say.
        events: AsyncIterator[Any] = aiter(response.body_iterator)
        first = await anext(events)
        response.body_iterator = _events(first, events, finish)
    else:
        content = finish(bytes(response.body))
        response = Response(content, response.status_code, media_type="application/json")
    if exchange.refusal is not None:
        raise exchange.refusal
    return response


async def _events(
    event: Any, rest: AsyncIterator[Any], finish: Callable[[str], bytes]
) -> AsyncIterator[ServerSentEvent]:
    while event is not None:
        event = ServerSentEvent(**event) if isinstance(event, dict) else event
        event.data = finish(event.data).decode()
        yield event
        event = await anext(rest, None)


def _tidy(error: Json) -> None:
    """Say in the message which field protobuf could not read, and leave out how it got there."""
    details = error.get("data")
    first = details[0] if isinstance(details, list) and details else {}
    cause = first.get("metadata", {}).pop("parseError", None) or error["message"]
    if "Failed to parse" in cause:
        fields = re.findall(r"Failed to parse (\w+) field: ", cause)
        problem = re.sub(r"Failed to parse \w+ field: | at \w+Request[\w.\[\]]*", "", cause)
        cause = f"{'.'.join(fields)}: {problem.rstrip('.')}"
    error["message"] = clip(cause)
