"""JSON-RPC requests as the SDK wants them, and its replies as older callers want them.

Agno's routes and `tasks/send` of A2A 0.1 are both read as A2A 0.3.
"""

import uuid
from typing import Any

from a2a.compat.v0_3.conversions import to_core_send_message_request
from a2a.compat.v0_3.jsonrpc_adapter import JSONRPC03Adapter
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils.errors import InvalidRequestError, MethodNotFoundError
from pydantic import ValidationError

from countermand.agents.a2a.wire import Json, present
from countermand.gateway.a2a.context import RequestContext
from countermand.gateway.a2a.inputs import invalid
from countermand.model.errors import clip

AGNO = {
    "/v1/message:send": "message/send",
    "/v1/message:stream": "message/stream",
    "/v1/tasks:get": "tasks/get",
    "/v1/tasks:cancel": "tasks/cancel",
}
_FIRST = {"tasks/send": "message/send", "tasks/sendSubscribe": "message/stream"}
_OLD: dict[str, Any] = JSONRPC03Adapter.METHOD_TO_MODEL


def request_id(body: Json) -> str | int | None:
    id = body.get("id")
    return id if isinstance(id, str | int) and not isinstance(id, bool) else None


def normal(body: Json, path: str, exchange: RequestContext) -> Json:
    """The request in 1.0 or 0.3. The SDK's own complaints would name its classes, not the field."""
    if path in AGNO:
        body = {"jsonrpc": "2.0", "id": "", **body, "method": AGNO[path]}
    method, params = body.get("method"), body.get("params")
    params = {} if params is None else params
    if body.get("jsonrpc") != "2.0":
        raise InvalidRequestError('jsonrpc: it must be "2.0"')
    if request_id(body) is None:
        raise InvalidRequestError("id: give a string or an integer")
    if not (method and isinstance(method, str)):
        raise InvalidRequestError("method: give the name of one, such as SendMessage")
    if method not in {*_FIRST, *_OLD, *JsonRpcDispatcher.METHOD_TO_MODEL}:
        raise MethodNotFoundError(f"method: A2A has none called {clip(method, 80)!r}")
    if not isinstance(params, dict):
        raise invalid("params", "give an object")
    if method in _FIRST:
        method, params = _FIRST[method], _from_the_first(params, exchange)
    exchange.params, exchange.old = params, method in _OLD
    body = {"jsonrpc": "2.0", "id": body["id"], "method": method, "params": params}
    if exchange.old:
        _check_old(body)
    return body


def finish(result: Json, method: str, exchange: RequestContext) -> None:
    """Add to a 0.3 result what the SDK leaves out."""
    if result.get("kind") == "status-update" and method == "message/stream":
        result["final"] |= result["status"]["state"] == "input-required"
    if exchange.chosen_id is not None:
        result |= {"id": exchange.chosen_id, "sessionId": result["contextId"]}
        if "artifact" in result:
            result["artifact"] |= {flag: result[flag] for flag in ("append", "lastChunk")}
        holders = [*result.get("artifacts", ()), *result.get("history", ()), result.get("artifact")]
        for holder in filter(None, [*holders, result.get("status", {}).get("message")]):
            for part in holder["parts"]:
                part["type"] = part["kind"]


def _from_the_first(params: Json, exchange: RequestContext) -> Json:
    id, message, given = params.get("id"), params.get("message"), params.get("configuration")
    if not (id and isinstance(id, str)):
        raise invalid("id", "tasks/send needs an id for the task")
    if not isinstance(message, dict):
        raise invalid("message", "give an object with a role and parts")
    exchange.chosen_id = id
    context = present(contextId=params.get("sessionId") or params.get("contextId"))
    configuration = present(
        pushNotificationConfig=params.get("pushNotification"),
        historyLength=params.get("historyLength"),
    )
    return present(
        message={"messageId": uuid.uuid4().hex, **context, **message},
        configuration=configuration | (given if isinstance(given, dict) else {}),
        metadata=params.get("metadata"),
    )


def _check_old(body: Json) -> None:
    try:
        request = _OLD[body["method"]].model_validate(body)
    except ValidationError as error:
        fault = error.errors()[0]
        # In a union pydantic puts the name of a class among the keys.
        keys = [key for key in fault["loc"][1:] if not str(key)[0].isupper()]
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        problem = "give an object" if fault["type"] == "model_type" else fault["msg"]
        raise invalid(path.lstrip(".") or "params", problem) from None
    if body["method"] in _FIRST.values():
        try:
            to_core_send_message_request(request)
        except (ValueError, KeyError, OverflowError):
            raise invalid("message", "a file is not base64, or a number is out of range") from None
