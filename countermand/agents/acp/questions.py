"""An agent's permission and elicitation requests, each of which gets exactly one response."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from countermand.agents.acp.wire import CANCELLED, Json, RequestId, Wire, fields, items, string
from countermand.model.calls import Report
from countermand.model.errors import clip
from countermand.model.values import Part

_KINDS = {"allow": ("allow_once", "allow_always"), "deny": ("reject_once", "reject_always")}
_DECLINE = "decline"
_TYPES: dict[str, list[type]] = {
    "integer": [int],
    "number": [int, float],
    "boolean": [bool],
    "array": [list],
}


@dataclass
class Permission:
    text: str
    options: list[Json]

    @classmethod
    def read(cls, params: Json, tool: Json) -> "Permission":
        """`tool` is all that is known of the tool call that the request is about."""
        title = string(params.get("title")) or string(tool.get("title")) or "go on"
        given = fields(params.get("subject")).get("command") or tool.get("rawInput")
        lines = [f"Allow: {title}?", string(params.get("description"))]
        if given:
            lines.append(string(given) or json.dumps(given, ensure_ascii=False))
        options = [option for option in items(params.get("options")) if "optionId" in option]
        return cls("\n".join(filter(None, lines)), options)

    @property
    def cancelled(self) -> Json:
        return {"outcome": {"outcome": "cancelled"}}

    @property
    def choices(self) -> list[str]:
        own = (string(option["optionId"]) for option in self.options)
        return list(dict.fromkeys([*(["allow"] if self._pick("allow") else []), "deny", *own]))

    def by_policy(self, policy: str) -> Json:
        return self._pick(policy) or self.cancelled

    def by_person(self, answer: object) -> Json:
        if answer in ("allow", "deny") and answer in self.choices:
            return self.by_policy(str(answer))
        if any(option["optionId"] == answer for option in self.options):
            return {"outcome": {"outcome": "selected", "optionId": answer}}
        raise ValueError(f"answer one of {', '.join(self.choices)}")

    def _pick(self, word: str) -> Json | None:
        for kind in _KINDS[word]:
            for option in self.options:
                if option.get("kind") == kind:
                    return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}
        return None


@dataclass
class Form:
    """An elicitation. One field takes a plain answer, and several take a JSON object."""

    message: str
    schema: Json

    @property
    def cancelled(self) -> Json:
        return {"action": "cancel"}

    @property
    def text(self) -> str:
        if len(self._fields) < 2:
            return self.message
        return f"{self.message}\nAnswer with a JSON object: {json.dumps(self._fields)}"

    @property
    def choices(self) -> list[str]:
        if not self._fields:
            return ["accept", _DECLINE]
        allowed = _allowed(*self._fields.values()) if len(self._fields) == 1 else []
        return [*allowed, _DECLINE] if allowed else []

    @property
    def _fields(self) -> dict[str, Json]:
        return {name: fields(rule) for name, rule in fields(self.schema.get("properties")).items()}

    def by_policy(self, policy: str) -> Json:
        # `allow` is no licence to make up what a person would have said.
        return {"action": "decline"}

    def by_person(self, answer: object) -> Json:
        if answer == _DECLINE:
            return {"action": "decline"}
        if not self._fields:
            if answer != "accept":
                raise ValueError(f"answer accept or {_DECLINE}")
            return {"action": "accept", "content": {}}
        if len(self._fields) == 1 and not isinstance(answer, dict):
            answer = dict.fromkeys(self._fields, answer)
        content = _parsed(answer)
        if not isinstance(content, dict):
            raise ValueError("answer with a JSON object")
        required = self.schema.get("required")
        for name in required if isinstance(required, list) else []:
            if string(name) not in content:
                raise ValueError(f"{name} is required")
        return {
            "action": "accept",
            "content": {name: self._value(name, value) for name, value in content.items()},
        }

    def _value(self, name: str, value: object) -> object:
        if (rule := self._fields.get(name)) is None:
            raise ValueError(f"the form has no field {name}")
        kind = string(rule.get("type"))
        if kind in _TYPES:
            if type(value := _parsed(value)) not in _TYPES[kind]:
                raise ValueError(f"{name} must be a JSON {kind}")
            return value
        text = value if isinstance(value, str) else json.dumps(value)
        if (allowed := _allowed(rule)) and text not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(allowed)}")
        return text


def _allowed(rule: Json) -> list[str]:
    if rule.get("type") == "boolean":
        return ["true", "false"]
    if isinstance(rule.get("enum"), list):
        return [string(value) for value in rule["enum"]]
    return [string(option.get("const")) for option in items(rule.get("oneOf"))]


def _parsed(value: object) -> object:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value, parse_constant=str)
    return value


@dataclass
class _Pending:
    id: RequestId
    name: str
    request: Permission | Form


class Questions:
    """The requests that wait for a person, who is shown one at a time."""

    def __init__(self, policy: str, wire: Wire, report: Callable[[Report], None]) -> None:
        self._policy = policy
        self._wire = wire
        self._report = report
        self._pending: list[_Pending] = []
        self._numbers = count(1)
        self._closed = False

    def ask(self, id: RequestId, request: Permission | Form) -> None:
        if self._closed:
            self._wire.reply(id, request.cancelled)
        elif self._policy != "ask":
            self._wire.reply(id, request.by_policy(self._policy))
        else:
            self._pending.append(_Pending(id, str(next(self._numbers)), request))
            if len(self._pending) == 1:
                self._show()

    def answer(self, name: str | None, parts: list[Part]) -> None:
        """Answer the question that is shown. An answer to any other is late, and is dropped."""
        if not self._pending or name not in (None, self._pending[0].name):
            self._show()
            return
        first = self._pending[0]
        data = [part.data for part in parts if part.data is not None]
        answer = data[-1] if data else "".join(part.text or "" for part in parts).strip()
        try:
            self._wire.reply(first.id, first.request.by_person(answer))
        except ValueError as error:
            first.name = str(next(self._numbers))
            self._show(f"That answer does not fit: {error}.\n")
        else:
            self._settled(first)

    def withdraw(self, id: object) -> None:
        """The agent has cancelled one request. Its turn goes on."""
        for pending in self._pending:
            if pending.id == id:
                self._wire.refuse(pending.id, CANCELLED, "Request cancelled")
                self._settled(pending)
                return

    def drop(self) -> None:
        """Cancel every request from our side, for a reason that is not the user's."""
        for pending in self._pending[::-1]:
            self.withdraw(pending.id)

    def close(self) -> None:
        """Answer every request with `cancelled`, now and from now on."""
        waiting, self._pending = self._pending, []
        for pending in waiting:
            self._wire.reply(pending.id, pending.request.cancelled)
        if waiting:
            self._show()
        self._closed = True

    def _settled(self, pending: _Pending) -> None:
        shown = pending is self._pending[0]
        self._pending.remove(pending)
        if shown:
            self._report(Report(state="working"))
            if self._pending:
                self._show()

    def _show(self, preface: str = "") -> None:
        if self._closed:
            return
        if not self._pending:
            self._report(Report(state="working"))
            return
        first = self._pending[0]
        self._report(
            Report(
                state="input-required",
                detail=clip(preface + first.request.text),
                choices=first.request.choices,
                question=first.name,
            )
        )
