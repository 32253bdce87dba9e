"""What the frameworks share about tools: their effects, and children that are offered as tools."""

import contextlib
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError, create_model
from pydantic_core import to_json, to_jsonable_python

from countermand import ChildFailed, Delegation, Effect, Saga, UsageError, current_saga


class Effects:
    def __init__(self, by_tool: Mapping[str, Effect] | None) -> None:
        self._by_tool = dict(by_tool or {})

    def __contains__(self, tool: str) -> bool:
        return tool in self._by_tool

    def __getitem__(self, tool: str) -> Effect:
        return self._by_tool.get(tool, Effect())

    def check(self, tools: Collection[str]) -> None:
        """With a misspelt name, a tool would run without its undo or its approval."""
        if unknown := self._by_tool.keys() - tools:
            known = ", ".join(sorted(tools)) or "none"
            raise UsageError(
                f"effects names {min(unknown)!r}, which is no tool (there are: {known})"
            )

    @contextlib.asynccontextmanager
    async def call(
        self, tool: str, arguments: Any, matching: str | None, result_key: str | None = None
    ) -> AsyncIterator[None]:
        """Around one call. `matching` is the type of its activity, or None if it has none."""
        saga, effect = current_saga(), self[tool]
        arguments = to_jsonable_python(arguments, fallback=str)
        step: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if matching is not None:
            step = saga.as_step(
                tool,
                matching,
                undo=effect.undo,
                input=arguments,
                result_key=result_key,
                irreversible=effect.irreversible,
                on_cancel=effect.on_cancel,
                timeout=effect.timeout,
            )
        elif effect.undo is not None or effect.irreversible:
            raise UsageError(
                f"{tool} runs in the workflow, so declare the effect on the work that it starts"
            )
        else:
            await saga.checkpoint()
        if effect.approve:
            await saga.approve(f"Run {tool} with {json.dumps(arguments, ensure_ascii=False)}?")
        with step:
            yield


@dataclass(frozen=True)
class ChildTool:
    """A child of the run, as a tool that runs in the workflow."""

    name: str
    description: str
    schema: dict[str, Any]
    call: Callable[[dict[str, Any]], Awaitable[str]]


def child_tool(
    target: str | Delegation[Any, Any], description: str | None, name: str | None, **options: Any
) -> ChildTool:
    fields: dict[str, Any] = {"message": (str, ...)}
    default = target if isinstance(target, str) else target.name
    if not isinstance(target, str):
        fields = {"input": (target.input_type, ...)} if target.input_type else {}
        description = description or target.__doc__
    name = name or re.sub(r"[^\w-]", "_", default, flags=re.ASCII)
    takes: type[BaseModel] = create_model(name, **fields)

    async def call(arguments: dict[str, Any]) -> str:
        try:
            given = dict(takes.model_validate(arguments))
            result = await current_saga().delegate(target, *given.values(), **options)
        except (ValidationError, ChildFailed) as error:
            return f"Error: {error}"
        if isinstance(target, str):
            result = result.text or result.data
        return result if isinstance(result, str) else to_json(result).decode()

    about = description or f"Hand a task to {default}, and wait for its reply."
    return ChildTool(name, about, takes.model_json_schema(), call)


def saga_if_any() -> Saga | None:
    """An agent still works outside a delegation, as its framework has it."""
    with contextlib.suppress(UsageError):
        return current_saga()
    return None
