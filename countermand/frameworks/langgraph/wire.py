"""What crosses between the workflow and a node's step."""

import base64
import sys
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command
from pydantic_core import from_json, to_jsonable_python

from countermand import UsageError

ACTIVITY = "langgraph.node"
RESULT_KEY = "result.shown"
SERIALIZER = JsonPlusSerializer(allowed_msgpack_modules=True)

_TUPLE = "__tuple__"


@dataclass
class Call:
    """The input of a node's step. Its output has `result`, or `pause`."""

    graph: str
    path: list[str]
    """The names of the subgraphs around the node, and then its own."""
    state: str
    surroundings: str
    """Packed: its `config`, its `context`, and for a handler of errors its `error`."""
    build: str | None = None
    """Packed: the arguments for the function that builds the graph."""
    tool: str | None = None
    """The step is one call of this tool."""
    approved: list[Any] | None = None
    """The tool and the arguments that a person has said yes to, for middleware to call."""
    resume: str | None = None
    """Packed: where it paused, and the answers."""
    barred: list[str] = field(default_factory=list)
    """The calls of tools that have failed, and could not be undone."""
    asked: list[str] = field(default_factory=list)
    """Packed: the questions of each pause so far, with their answers. The output repeats them."""
    after: str | None = None
    """The key of the last step that paused and completed. This one builds on what that did."""
    setup: str | None = None
    """A digest of the node's models, prompts and tools, for a resumed run to compare."""


def pack(value: Any) -> str:
    """In LangGraph's own format, for as JSON a state's messages would become dicts."""
    try:
        kind, data = SERIALIZER.dumps_typed(_marked(value))
    except TypeError as error:
        raise UsageError(
            f"a graph's state, context and config go from step to step ({error}); "
            "keep clients and connections out of them, at the top of the module"
        ) from None
    return f"{kind}:{base64.b64encode(data).decode()}"


def unpack(packed: str) -> Any:
    kind, _, data = packed.partition(":")
    return _unmarked(SERIALIZER.loads_typed((kind, base64.b64decode(data))))


def _marked(value: Any) -> Any:
    """That format makes a list of a tuple, and so two messages of `("user", "hello")`."""
    if type(value) is tuple:
        return {_TUPLE: _marked(list(value))}
    return _within(value, _marked)


def _unmarked(value: Any) -> Any:
    if type(value) is dict and value.keys() == {_TUPLE}:
        return tuple(_unmarked(value[_TUPLE]))
    return _within(value, _unmarked)


def _within(value: Any, change: Any) -> Any:
    if isinstance(value, Command):  # LangGraph compares its `graph` by identity.
        return replace(
            value, graph=value.graph and sys.intern(value.graph), update=change(value.update)
        )
    if type(value) is dict:
        return {key: change(each) for key, each in value.items()}
    return [change(each) for each in value] if type(value) is list else value


def as_json(value: Any) -> Any:
    return to_jsonable_python(value, fallback=str, bytes_mode="base64")


def outputs(update: Any) -> list[Any]:
    """The messages and commands in what a `ToolNode` returns."""
    if isinstance(update, dict | list):
        inner = update.values() if isinstance(update, dict) else update
        return [output for each in inner for output in outputs(each)]
    return [update]


def tool_messages(update: Any) -> list[ToolMessage]:
    found = [
        outputs(each.update) if isinstance(each, Command) else [each] for each in outputs(update)
    ]
    return [each for some in found for each in some if isinstance(each, ToolMessage)]


def tool_failure(update: Any) -> str | None:
    failed = [each for each in tool_messages(update) if each.status == "error"]
    return (failed[0].text or "the tool failed") if failed else None


def tool_result(update: Any) -> Any:
    """A `ToolNode` has written any result but text as JSON."""
    for message in tool_messages(update):
        content = message.content
        is_json = isinstance(content, str) and content.startswith(("{", "["))
        try:
            return from_json(str(content)) if is_json else content
        except ValueError:
            return content
    return None
