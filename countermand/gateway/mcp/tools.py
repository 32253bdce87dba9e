"""What `tools/list` says: a tool for each delegation, and those that act on a run."""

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
    StrictBool,
    create_model,
)

from countermand.gateway import delegations
from countermand.model.errors import UsageError, clip, describe
from countermand.model.outcome import Outcome
from countermand.model.values import portable
from countermand.model.views.forecast import Forecast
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


class Order(Control):
    """It takes no `force` and no budget. Those overrule a safeguard, which is for a person."""

    dry_run: StrictBool = Field(
        default=False, description="Change nothing, and give a `forecast` of what this would do."
    )


class Cancel(Order):
    """Stop a run's agents and undo its steps. The Outcome says whether anything was left."""

    note: str | None = Field(default=None, description="Why, for the audit trail.")
    keep: StrictBool | list[str] = Field(
        default=False,
        description="The names of steps and children whose completed work is not to be undone, or "
        "true for all. Keep it if the user may want to `resume`.",
    )


class Undo(Order):
    """Undo what still stands of a run that has ended. `warnings` name what cannot be undone."""

    names: list[str] | None = Field(
        default=None, description="The steps and children to undo. Leave it out to undo all."
    )


class Resume(Order):
    """Go on from a run that was canceled or failed, as a new run, and wait a while for that.

    Work that the old run kept is reused if it is needed again, and is otherwise undone.
    """

    arguments: Json | None = Field(
        default=None,
        description="All the arguments of the tool that started the run, if any are to change.",
    )


CONTROLS: dict[str, type[Control]] = {
    "status": Status,
    "answer": Answer,
    "cancel": Cancel,
    "undo": Undo,
    "resume": Resume,
}


def control_tools() -> list[types.Tool]:
    return [
        types.Tool(
            name=name,
            description=inspect.getdoc(shape),
            input_schema=shape.model_json_schema(),
            output_schema=_outcome_schema(Any, issubclass(shape, Order)),
            annotations=types.ToolAnnotations(
                read_only_hint=shape is Status,
                destructive_hint=shape is not Status,
                idempotent_hint=shape is not Answer,
            ),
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
    """Hosts take fewer characters in a name than we do, and some names are in use."""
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


def _outcome_schema(result: Any, has_dry_run: bool = False) -> Json:
    more: Json = {"forecast": (Forecast | None, None)} if has_dry_run else {}
    model = create_model("Outcome", __base__=Outcome, result=(result | None, None), **more)
    return model.model_json_schema(mode="serialization")
