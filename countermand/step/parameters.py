"""A function's parameters, as far as a model or a person gives them: as JSON, by name."""

import contextlib
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Annotated, Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from countermand.model.errors import UsageError, describe

_FRAMEWORKS = (
    *(
        "pydantic_ai.",
        "agents.run_context",
        "agents.tool_context",
        "langchain.",
        "langchain_core.",
        "langgraph.",
    ),
    *("google.adk.", "agno.", "crewai.", "strands.", "llama_index.", "mcp.server.", "fastmcp."),
)
"""An argument of one of their types is the framework's context, and none of the model's."""


class Parameters:
    def __init__(self, function: Callable[..., Any], omit: Collection[str] = ()) -> None:
        self._function = function
        self._all = inspect.signature(function).parameters
        owner = getattr(function, "__qualname__", "").rpartition(".")[0].rpartition(".")[2]
        self._omitted = {*omit, *({"self", "cls"} & {*[*self._all][: owner.isidentifier()]})}
        self.takes_any = any(each.kind == each.VAR_KEYWORD for each in self._all.values())

    @cached_property
    def hints(self) -> dict[str, Any]:
        # Not read until needed, for they may name what is defined further down the module.
        return self._hints(include_extras=False)

    def _hints(self, include_extras: bool) -> dict[str, Any]:
        try:
            return typing.get_type_hints(self._function, include_extras=include_extras)
        except (NameError, TypeError):
            return {}

    def omits(self, name: str, value: object = None) -> bool:
        hint = self.hints.get(name)
        types = (type(value), typing.get_origin(hint) or hint)
        modules = (getattr(each, "__module__", "") for each in types)
        return name in self._omitted or any(each.startswith(_FRAMEWORKS) for each in modules)

    def recorded(self, arguments: Any) -> Any:
        """A model's arguments, without those that no record is to hold."""
        if not isinstance(arguments, dict):
            return arguments
        return {name: each for name, each in arguments.items() if name not in self._omitted}

    @property
    def names(self) -> list[str]:
        """It reads no hints, so a framework's context is among them."""
        named = (name for name, each in self._all.items() if each.kind != each.VAR_KEYWORD)
        return [name for name in named if name not in self._omitted]

    @cached_property
    def _types(self) -> dict[str, TypeAdapter[Any]]:
        hints, found = self._hints(include_extras=True), {}
        for name in (each for each in self.names if not self.omits(each)):
            parameter, hint = self._all[name], hints.get(name, Any)
            if parameter.kind == parameter.VAR_POSITIONAL:
                hint = list[hint]  # type: ignore[valid-type]
            elif isinstance(parameter.default, FieldInfo) and parameter.default.metadata:
                hint = Annotated[hint, *parameter.default.metadata]
            with contextlib.suppress(Exception):  # JSON cannot make one, so nobody can give it.
                adapter = TypeAdapter[Any](hint)
                adapter.json_schema()
                found[name] = adapter
        return found

    def _defaults(self) -> dict[str, Any]:
        found = {}
        for name in self.names:
            default = self._all[name].default
            if isinstance(default, FieldInfo) and not default.is_required():
                found[name] = default.get_default(call_default_factory=True)
            elif not isinstance(default, FieldInfo) and default is not inspect.Parameter.empty:
                found[name] = default
        return found

    def schema(self) -> dict[str, Any]:
        """It requires nothing, for what a change leaves out stays as it was."""
        each, shared = TypeAdapter.json_schemas(
            (name, "validation", adapter) for name, adapter in self._types.items()
        )
        return {
            "type": "object",
            "properties": {name: schema for (name, _), schema in each.items()},
            "additionalProperties": self.takes_any,
            **shared,
        }

    def value(self, name: str, given: Any) -> Any:
        """What the function gets for this JSON. Raises UsageError if it does not fit."""
        if name not in self._types:
            if name in self._all and self._all[name].kind != inspect.Parameter.VAR_KEYWORD:
                raise UsageError(f"{name} cannot be changed")
            return given
        try:
            return self._types[name].validate_json(to_json(given))
        except Exception as error:
            raise UsageError(f"{name}: {describe(error)}") from None

    def values(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """With the defaults. One that does not fit stays JSON."""
        found = self._defaults() | dict(arguments)
        for name, given in arguments.items():
            with contextlib.suppress(UsageError):
                found[name] = self.value(name, given)
        return found
