"""A form that an agent wants filled in, as ACP and MCP both send it."""

import json
from contextlib import suppress
from dataclasses import dataclass

from countermand.agents.runtime.json_values import Json, fields, items, string

_DECLINE = "decline"
_TYPES: dict[str, list[type]] = {
    "integer": [int],
    "number": [int, float],
    "boolean": [bool],
    "array": [list],
}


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
