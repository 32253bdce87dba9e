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
_LIMITS = (("minimum", "maximum"), ("minLength", "maxLength"), ("minItems", "maxItems"))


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
        if [rule.get("type") for rule in self._fields.values()] == ["array"]:
            return f"{self.message}\nAnswer with a JSON array: {json.dumps(*self._fields.values())}"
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
        preset = {name: rule.get("default") for name, rule in self._fields.items()}
        preset = {name: value for name, value in preset.items() if value is not None}
        required = self.schema.get("required")
        for name in required if isinstance(required, list) else []:
            if string(name) not in content | preset:
                raise ValueError(f"{name} is required")
        given = {name: self._value(name, value) for name, value in content.items()}
        for name, value in given.items():
            _check_limits(name, value, self._fields[name])
        return {"action": "accept", "content": preset | given}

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


def _check_limits(name: str, value: object, rule: Json) -> None:
    """The agent judges `pattern` and `format`, whose dialects differ from Python's."""
    size = len(value) if isinstance(value, str | list) else value
    assert isinstance(size, int | float)
    for least, most in _LIMITS:
        if isinstance(limit := rule.get(least), int | float) and size < limit:
            raise ValueError(f"{name} is below its {least}, {limit}")
        if isinstance(limit := rule.get(most), int | float) and size > limit:
            raise ValueError(f"{name} is above its {most}, {limit}")
    allowed = _allowed(fields(rule.get("items")))
    if isinstance(value, list) and allowed and any(each not in allowed for each in value):
        raise ValueError(f"{name} may hold only {', '.join(allowed)}")


def _allowed(rule: Json) -> list[str]:
    if rule.get("type") == "boolean":
        return ["true", "false"]
    if isinstance(rule.get("enum"), list):
        return [string(value) for value in rule["enum"]]
    options = items(rule.get("oneOf") or rule.get("anyOf"))
    return [string(option["const"]) for option in options if "const" in option]


def _parsed(value: object) -> object:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value, parse_constant=str)
    return value
