"""What `tools/list` says: a tool for each delegation, and three for runs that are under way."""

import inspect
import re
from collections.abc import Iterable
from typing import Any, Self

from jsonschema import Draft202012Validator
from mcp import types
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PydanticUserError,
    create_model,
)

from countermand.gateway import delegations
from countermand.model.errors import UsageError, clip, describe
from countermand.model.outcome import Outcome
from countermand.model.values import portable
from countermand.saga.delegation import Delegation

Json = dict[str, Any]


class Control(BaseModel):
    """The arguments of a tool that acts on a run. Its docstring is what the model reads."""

    model_config = ConfigDict(extra="forbid")

    id: str = Field(description="The run's id.")

    @classmethod
    def read(cls, arguments: Json) -> Self:
        try:
            return cls.model_validate(portable(arguments))
        except ValueError as error:
            raise UsageError(f"invalid arguments: {describe(error)}") from None


class Status(Control):
    """Wait a while for a run to end or to ask something, and give its Outcome so far."""

    wait: bool = Field(default=True, description="With false, give the Outcome so far at once.")


class Answer(Control):
    """Give the user's answer to a question that a run asks, and wait a while for the run to end.

    The question is meant for a person, so ask the user. This can refuse an approval, not give one.
    An agent's question counts as an approval.
    """

    value: Any = Field(description="The answer. If the question has choices, one of them.")
    to: str | None = Field(default=None, description="The question's name.")


class Cancel(Control):
    """Stop a run's agents and undo its steps. The Outcome says whether anything was left."""

    note: str | None = Field(default=None, description="Why, for the audit trail.")


CONTROLS: dict[str, type[Control]] = {"status": Status, "answer": Answer, "cancel": Cancel}


def control_tools() -> list[types.Tool]:
    return [
        types.Tool(
            name=name,
            description=inspect.getdoc(shape),
            input_schema=shape.model_json_schema(),
            output_schema=_outcome_schema(Any),
            annotations=types.ToolAnnotations(read_only_hint=shape is Status),
        )
        for name, shape in CONTROLS.items()
    ]


class DelegationTool:
    """An input that is an object is the tool's arguments. Any other is its one argument."""

    def __init__(self, name: str, delegation: Delegation[Any, Any]) -> None:
        self.delegation = delegation
        parameters = delegations.parameters(delegation)
        schema = _input_schema(delegation)
        self._is_object = schema.get("type") == "object"
        self._names = [each.name for each in parameters]
        self._required = [each.name for each in parameters if each.default is each.empty]
        try:
            output = _outcome_schema(delegation.result_type or Any)
        except (PydanticUserError, NameError):
            output = _outcome_schema(Any)  # Only an input's type has to be one that JSON can hold.
        self._output = Draft202012Validator(output)
        self.listed = types.Tool(
            name=name,
            description=delegations.description(delegation),
            input_schema=schema if self._is_object else self._wrapped(schema),
            output_schema=output,
            # Ending this server stops no run, and a client that counts on that must know.
            _meta={"countermand": {"durable": True}},
        )

    def input_of(self, arguments: Json) -> Any:
        name = self.delegation.name
        if self._is_object:
            value: Any = arguments
        elif set(self._required) <= arguments.keys() <= set(self._names):
            value = next(iter(arguments.values()), None)
        else:
            takes = f"one argument, {self._names[0]!r}" if self._names else "no arguments"
            given = clip(", ".join(map(repr, arguments)), 200) or "none"
            raise UsageError(f"{name} takes {takes}, and was given {given}")
        try:
            self.delegation.check_input(portable(value))
        except ValueError as error:
            raise UsageError(f"invalid input for {name}: {error}") from None
        return value

    def declares(self, outcome: Json) -> bool:
        """Whether an Outcome fits the tool's schema. Nothing holds a result to its annotation."""
        return bool(self._output.is_valid(outcome))

    def _wrapped(self, schema: Json) -> Json:
        shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
        return shared | {
            "type": "object",
            "properties": dict.fromkeys(self._names, schema),
            "required": self._required,
            "additionalProperties": False,
        }


def by_name(served: Iterable[Delegation[Any, Any]]) -> dict[str, DelegationTool]:
    """Hosts take fewer characters in a name than we do, and three names are in use."""
    tools: dict[str, DelegationTool] = {}
    spelled = {each: re.sub(r"[^A-Za-z0-9_-]", "_", each.name) for each in served}
    for delegation in sorted(spelled, key=lambda each: (spelled[each] != each.name, each.name)):
        name = spelled[delegation]
        while name in tools or name in CONTROLS:
            name += "_"
        tools[name] = DelegationTool(name, delegation)
    return tools


def _input_schema(delegation: Delegation[Any, Any]) -> Json:
    schema = delegations.input_schema(delegation)
    if "$ref" in schema:  # A recursive model. MCP wants its type at the top.
        return {"$defs": schema["$defs"], **schema["$defs"][schema["$ref"].rpartition("/")[2]]}
    return schema


def _outcome_schema(result: Any) -> Json:
    model = create_model("Outcome", __base__=Outcome, result=(result | None, None))
    return model.model_json_schema(mode="serialization")
