"""What an HTTP status or an error code says, in the same words for every dialect.

Servers do not notice a repeated message. So a send is tried again only if it was never accepted:
with no connection, a 429, or a 503 with Retry-After. A status such as 400, 401 or 404 proves that
nobody acted. After any other, or a server's error, the task may exist.
"""

from typing import Any

from countermand.agents.runtime.errors import AgentError, Kind, UnknownTask
from countermand.agents.runtime.json_values import fields, items

_CODES: dict[object, Kind] = {
    -32001: "not found",
    -32002: "not cancelable",
    -32004: "unsupported",
    -32601: "unsupported",
    **dict.fromkeys((-32003, -32005, -32008, -32009, -32600, -32602, -32700), "rejected"),
    "TASK_NOT_FOUND": "not found",
    "TASK_NOT_CANCELABLE": "not cancelable",
    "UNSUPPORTED_OPERATION": "unsupported",
    "METHOD_NOT_FOUND": "unsupported",
}
_STATUSES: dict[int, Kind] = {
    401: "not authorized",
    403: "not authorized",
    404: "not found",
    405: "unsupported",
    # A proxy may give these two after it has passed the request on.
    408: "no answer",
    499: "no answer",
    429: "rate limited",
    501: "unsupported",
    502: "no answer",
    503: "no answer",
    504: "no answer",
}
_TURNED_AWAY = frozenset(
    {400, 401, 402, 403, 404, 405, 406, 407, 410, 411, 413, 414, 415, 421, 422, 426, 428, 429, 431}
    | {501, 505}
)
"""The statuses that prove that no agent acted. Hosts give others, such as 424, while it works."""


def refusal(status: int, body: Any) -> AgentError | None:
    """The error in a reply: JSON-RPC's, HTTP+JSON's, or a bare HTTP status."""
    error = fields(body).get("error")
    if status < 300 and not error:
        return None
    error = error if isinstance(error, dict) else {"message": error or fields(body).get("detail")}
    code = error.get("code")
    if status < 300 and isinstance(code, int) and 400 <= code < 600:
        status = code  # HTTP+JSON, inside a stream
    names = [code, *(detail.get("reason") for detail in items(error.get("details")))]
    known = [_CODES[name] for name in names if isinstance(name, int | str) and name in _CODES]
    by_status: Kind = "rejected" if 300 <= status < 500 and code != -32603 else "internal error"
    kind = known[0] if known else _STATUSES.get(status, by_status)
    label = f"HTTP {status}" if status >= 300 else f"code {code}"
    detail = f"{label}: {error['message']}" if error.get("message") else label
    error_type = UnknownTask if known[:1] == ["not found"] else AgentError
    return error_type(kind, detail, in_doubt=status >= 300 and status not in _TURNED_AWAY)
