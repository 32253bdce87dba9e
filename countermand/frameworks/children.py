"""Children that a model can choose as tools: an agent, a delegation, or an MCP server's tools."""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack

from pydantic import BaseModel, ValidationError, create_model
from pydantic_core import to_json
from temporalio import workflow

from countermand import (
    ChildFailed,
    Delegation,
    Effect,
    Part,
    Reply,
    UsageError,
    approve_call,
    current_saga,
)

T = TypeVar("T")
Listing = str | Path | Mapping[str, Any]
Block = Callable[[str | Part], Any]
Condition = Callable[..., object]

_SERVER_CHECKS_PATCH = "countermand.mcp-server-checks"
_LONGEST_NAME = 64
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class Declarations(TypedDict, total=False):
    """Each names tools. One in none of the first three is `unknown` after a wind-down."""

    undos: Mapping[str, str | Callable[..., object]] | None
    read_only: Collection[str]
    irreversible: Collection[str]
    approve: Collection[str] | Mapping[str, bool | Condition] | Condition
    """Or each name with a condition, or one condition for all."""
    on_decline: Literal["cancel", "continue"]
    only: Collection[str] | None


@dataclass(frozen=True)
class ChildTool:
    """A child of the run, as a tool that runs in the workflow."""

    name: str
    description: str
    schema: dict[str, Any]
    call: Callable[[dict[str, Any]], Awaitable[Any]]


class ChildTools(ABC, Generic[T]):
    """`delegate_tool` and `mcp_tools` for one framework, whose tools are of the type `T`."""

    @abstractmethod
    def as_tool(self, child: ChildTool) -> T: ...

    @abstractmethod
    def block(self, each: str | Part) -> Any:
        """A text or an image, in the form in which the framework hands it to a model."""

    def delegate_tool(
        self,
        target: str | Delegation[Any, Any],
        description: str | None = None,
        *,
        name: str | None = None,
        **options: Any,
    ) -> T:
        """An agent from the config, or a delegation, as a tool. `options` go to `Saga.delegate`."""
        return self.as_tool(_delegate_tool(target, description, name, **options))

    def mcp_tools(self, agent: str, listing: Listing, **declared: Unpack[Declarations]) -> list[T]:
        """The tools of an MCP server in the config. `listing` is what `probe --json` printed.

        Keyword Args:
            undos: For each tool, an activity, or the name of a tool that gets the same arguments.
            read_only: The names of tools that change nothing.
            irreversible: Those that cannot be undone.
            approve: Those to ask a person about, or each name with a condition.
            on_decline: With `"continue"`, the model is told of a no.
            only: The tools to offer.
        """
        return [*map(self.as_tool, server_tools(agent, listing, self.block, **declared))]


def _delegate_tool(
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


# An MCP server's tools.


def server_tools(
    agent: str, listing: Listing, block: Block, **declared: Unpack[Declarations]
) -> list[ChildTool]:
    """A run must replay with the tools that it had, so they come from a file and not the server."""
    if unknown := declared.keys() - Declarations.__annotations__.keys():
        raise UsageError(f"mcp_tools() takes no {min(unknown)}=")
    tools, in_config = _read(agent, listing)
    undos, only = declared.get("undos") or {}, declared.get("only")
    read_only, irreversible = declared.get("read_only", ()), declared.get("irreversible", ())
    approve = _conditions(declared.get("approve", ()), tools)
    kinds = [*undos, *set(read_only), *set(irreversible)]
    named = {*kinds, *approve, *(only or ()), *(u for u in undos.values() if isinstance(u, str))}
    if unknown := named - tools.keys():
        raise UsageError(f"{agent} lists no tool {min(unknown)!r} (it has: {', '.join(tools)})")
    if twice := [name for name in kinds if kinds.count(name) > 1]:
        raise UsageError(f"name {twice[0]!r} in only one of undos, read_only and irreversible")

    def effect(name: str) -> dict[str, Any]:
        if name in undos:
            return {"undo": undos[name]}
        if name in irreversible:
            return {"irreversible": True}
        return {"read_only" if name in read_only or name in in_config else "undeclared": True}

    def gate(name: str) -> Effect:
        on_decline = declared.get("on_decline", "cancel")
        found = Effect(approve=approve.get(name, False), on_decline=on_decline)
        is_its_own = not callable(declared.get("approve"))
        found.check(name, tools[name]["inputSchema"].get("properties") if is_its_own else None)
        return found

    labels = _labels([name for name in tools if only is None or name in only])
    return [
        _server_tool(agent, tools[name], label, effect(name), gate(name), block)
        for name, label in labels.items()
    ]


def _conditions(approve: Any, tools: Collection[str]) -> Mapping[str, Any]:
    if callable(approve) or isinstance(approve, bool):
        return dict.fromkeys(tools, approve)
    return approve if isinstance(approve, Mapping) else dict.fromkeys(approve, True)


def _read(agent: str, listing: Listing) -> tuple[dict[str, Any], set[str]]:
    """The tools by name, and those that the config calls read-only."""
    try:
        found = listing if isinstance(listing, Mapping) else json.loads(Path(listing).read_bytes())
        return {tool["name"]: tool for tool in found["tools"]}, set(found.get("read_only", ()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"cannot read the tools of {agent} ({error}); save `countermand probe {agent} --json`"
        ) from None


def _labels(names: list[str]) -> dict[str, str]:
    """Models' APIs take fewer names than MCP does, and no two tools may come to share one."""
    labels: dict[str, str] = {}
    for name in names:
        label = plain = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
        number = 1
        while label in labels.values() or (label != name and label in names):
            number += 1
            label = f"{plain[: _LONGEST_NAME - 4]}_{number}"
        labels[name] = label
    return labels


def _server_tool(
    agent: str,
    tool: Mapping[str, Any],
    label: str,
    effect: dict[str, Any],
    gate: Effect,
    block: Block,
) -> ChildTool:
    name, schema = tool["name"], tool["inputSchema"]
    fault_in = _checker(schema)

    async def call(arguments: dict[str, Any]) -> Any:
        if not workflow.patched(_SERVER_CHECKS_PATCH) and (fault := fault_in(arguments)):
            return f"Error: {fault}"
        approval = await approve_call(name, gate, arguments, schema=schema)
        if approval.declined:
            return str(approval.declined)
        if not approval.changes:
            return await send(arguments)
        result = await send(approval.arguments)
        is_text = isinstance(result, str)
        return approval.for_a_model(result) if is_text else [block(approval.notice), *result]

    async def send(arguments: dict[str, Any]) -> Any:
        saga, options = current_saga(), dict(effect)
        if isinstance(undo := options.get("undo"), str):
            options["undo"] = {"tool": undo, "arguments": arguments}
        message = {"tool": name, "arguments": arguments}
        try:
            work = saga.delegate(agent, message, default_name=label, **options)
        except UsageError as error:  # An earlier call like it may have acted.
            return f"Error: {error}"
        try:
            return _for_a_model(await work, block)
        except ChildFailed as error:
            return f"Error: {error}"

    return ChildTool(label, tool.get("description") or name, schema, call)


def _checker(schema: dict[str, Any]) -> Callable[[object], str | None]:
    """The server judges arguments. Version 0.2.0 did so first, and its runs must replay."""
    from jsonschema import Draft202012Validator, validators  # It is slow to import.
    from referencing import Registry

    def fault_in(arguments: object) -> str | None:
        with suppress(Exception):
            kind = validators.validator_for(schema, Draft202012Validator)
            return str(next(kind(schema, registry=Registry()).iter_errors(arguments)).message)
        return None

    return fault_in


# All that such a tool gave, for a model.


def _for_a_model(reply: Reply, block: Block) -> Any:
    parts = [part for artifact in reply.artifacts for part in artifact.parts]
    content = [each for part in parts if (each := _shown(part, parts))]
    if any(isinstance(each, Part) for each in content):
        return [*map(block, content)]
    return "\n".join(map(str, content)) or "The tool gave no output."


def _shown(part: Part, parts: list[Part]) -> str | Part | None:
    about = ", ".join(filter(None, (part.filename, part.media_type)))
    if part.url is not None:
        return f"Resource: {part.url}" + (f" ({about})" if about else "")
    if part.raw is not None:
        if part.media_type in _IMAGES:
            return part
        with suppress(ValueError):
            return f"{about}:\n{base64.b64decode(part.raw).decode()}"
        # Most models would refuse the whole request for it.
        return f"A file of {part.byte_count():,} bytes ({about}), which the run has kept."
    if part.text is not None:
        return f"{about}:\n{part.text}" if part.filename else part.text
    is_said = any(_says(each.text, part.data) for each in parts if each.text)
    return None if is_said else to_json(part.data).decode()


def _says(text: str, data: object) -> bool:
    """Servers repeat their structured content as text, and some wrap a text to structure it."""
    if isinstance(data, dict) and list(data.values()) == [text]:
        return True
    with suppress(ValueError, RecursionError):
        return bool(json.loads(text) == data)
    return False


def data_uri(image: Part) -> str:
    return f"data:{image.media_type};base64,{image.raw}"
