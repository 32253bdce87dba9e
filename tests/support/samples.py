"""Sound input for each parser, and ways to spoil it."""

import json

from countermand.model.calls import Report


def nested(depth):
    return [nested(depth - 1)] if depth else 1


ODD = [
    *(None, True, 0, -1, 1.5, 10**40, 1e308, 1e-300, float("nan"), float("inf")),
    *("", " ", "x", "1e999999", "NaN", "\ud800", "\0", "~nobody-at-all", "x" * 5000, "http://["),
    *([], [None], [[]], [{}], ["\ud800"], {}, {"": None}, {"\ud800": 1}, nested(64), nested(65)),
]


def spoilt(value, tape):
    """A sound document with a few of its values replaced, swapped or taken out."""
    top = [json.loads(json.dumps(value))]
    for _ in range(tape.one(1, 1, 2, 3)):
        places, pending = [], [top]
        for holder in pending:
            for key in holder if isinstance(holder, dict) else range(len(holder)):
                places.append((holder, key))
                if isinstance(holder[key], dict | list) and len(pending) < 40:
                    pending.append(holder[key])
        holder, key = tape.one(*reversed(places))
        how = tape.one("odd", "odd", "odd", "copy", "drop")
        if how == "drop" and holder is not top:
            del holder[key]
        else:
            other, at = tape.one(*places)
            holder[key] = json.loads(json.dumps(other[at] if how == "copy" else tape.one(*ODD)))
    return top[0]


def assert_storable(report):
    """A report that failed here would leave its workflow stuck."""
    Report.model_validate(json.loads(json.dumps(report.plain(), allow_nan=False)))
    report.model_dump_json()


CONFIG = {
    "agents": {
        "a": {"a2a": "http://127.0.0.1:1", "token_env": "T", "patience": "5m", "ca_file": "ca"},
        "b": {"acp": ["agent", "--acp"], "permissions": "allow", "cancel_timeout": 1},
    },
    "store": {"folder": "store", "s3": "bucket", "endpoint": "http://127.0.0.1:2"},
    "gateway": {"keys": [{"principal": "p", "token_env": "K", "scopes": ["agents:run"]}]},
    "sweep_every": "1m",
}

YAML = [
    *("agents:", " a:", "  a2a: http://127.0.0.1:1", "store:", " folder:", "sweep_every:", "host:"),
    *("\n", "\n", "\n", " ", "\t", "- ", "? ", ": ", "[", "]", "{", "}", ",", "'", '"', "|", "#"),
    *("&x ", "*x ", "<<: ", "---", "%YAML 1.1", "%YAML 9.9", "!x ", "\\U", "\x00", "\ufeff"),
    *(f"!!{tag} " for tag in ("int", "float", "bool", "binary", "set", "omap", "pairs", "null")),
    *("1", "0x", "0o9", "_", ".nan", "1e999", "2020-13-45", "~", "9" * 5000),
]


PARTS = [{"text": "t"}, {"data": {"n": 1}}, {"file": {"bytes": "YQ==", "name": "f"}}, {"url": "u"}]
USAGE = {"countermand": {"usage": {"usd": "0.5", "tokens": 3}, "clean": False, "detail": "d"}}
MESSAGE = {"messageId": "m", "role": "agent", "parts": PARTS, "metadata": USAGE}
ARTIFACT = {"artifactId": "a", "name": "n", "parts": PARTS}
STATUS = {"state": "completed", "message": MESSAGE}
RESULTS = [
    {"id": "t", "contextId": "c", "status": STATUS, "artifacts": [ARTIFACT], "history": [MESSAGE]},
    {"task": {"id": "t", "status": {"state": "TASK_STATE_INPUT_REQUIRED"}, "metadata": USAGE}},
    {"statusUpdate": {"taskId": "t", "status": STATUS}},
    {"artifactUpdate": {"taskId": "t", "artifact": ARTIFACT, "append": True}},
    {"message": MESSAGE},
]

BLOCK = {"type": "resource", "resource": {"uri": "file:///a", "blob": "YQ==", "mimeType": "a/b"}}
UPDATES = [
    {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": "t"}},
    {"sessionUpdate": "agent_message", "messageId": "m", "content": [BLOCK]},
    {"sessionUpdate": "tool_call", "toolCallId": "c", "title": "t", "content": [{"type": "diff"}]},
    {"sessionUpdate": "tool_call_content_chunk", "toolCallId": "c", "content": BLOCK},
    {"sessionUpdate": "terminal_update", "terminalId": "t", "output": {"data": "YQ=="}},
    {"sessionUpdate": "usage_update", "used": 5, "cost": {"currency": "USD", "amount": 0.5}},
]
