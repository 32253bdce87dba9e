"""An MCP server's tools, as children that a model can choose."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict, Unpack

from temporalio import workflow

from countermand import ChildFailed, UsageError, current_saga
from countermand.frameworks.mcp_results import Form, for_a_model
from countermand.frameworks.tools import ChildTool

Listing = str | Path | Mapping[str, Any]

_SERVER_CHECKS_PATCH = "countermand.mcp-server-checks"
_LONGEST_NAME = 64


class Declarations(TypedDict, total=False):
    """Each names tools. One in none of the first three is `unknown` after a wind-down."""

    undos: Mapping[str, str | Callable[..., object]] | None
    read_only: Collection[str]
    irreversible: Collection[str]
    approve: Collection[str]
    only: Collection[str] | None


def server_tools(
    agent: str, listing: Listing, form: Form, **declared: Unpack[Declarations]
) -> list[ChildTool]:
    """A run must replay with the tools that it had, so they come from a file and not the server."""
    if unknown := declared.keys() - Declarations.__annotations__.keys():
        raise UsageError(f"mcp_tools() takes no {min(unknown)}=")
    tools, in_config = _read(agent, listing)
    undos, only = declared.get("undos") or {}, declared.get("only")
    read_only, irreversible = declared.get("read_only", ()), declared.get("irreversible", ())
    approve = declared.get("approve", ())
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

    labels = _labels([name for name in tools if only is None or name in only])
    return [
        _child(agent, tools[name], label, effect(name), name in approve, form)
        for name, label in labels.items()
    ]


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


def _child(
    agent: str,
    tool: Mapping[str, Any],
    label: str,
    effect: dict[str, Any],
    approve: bool,
    form: Form,
) -> ChildTool:
    name, schema = tool["name"], tool["inputSchema"]
    fault_in = _checker(schema)

    async def call(arguments: dict[str, Any]) -> Any:
        saga, options = current_saga(), dict(effect)
        if not workflow.patched(_SERVER_CHECKS_PATCH) and (fault := fault_in(arguments)):
            return f"Error: {fault}"
        if approve:
            await saga.approve(f"Run {name} with {json.dumps(arguments, ensure_ascii=False)}?")
        if isinstance(undo := options.get("undo"), str):
            options["undo"] = {"tool": undo, "arguments": arguments}
        message = {"tool": name, "arguments": arguments}
        try:
            work = saga.delegate(agent, message, default_name=label, **options)
        except UsageError as error:  # An earlier call like it may have acted.
            return f"Error: {error}"
        try:
            return for_a_model(await work, form)
        except ChildFailed as error:
            return f"Error: {error}"

    return ChildTool(label, tool.get("description") or name, schema, call)


def _checker(schema: dict[str, Any]) -> Callable[[object], str | None]:
    """The server judges arguments. Version 0.2.0 did so first, and its runs must replay."""
    from jsonschema import Draft202012Validator, validators  # These come with the extra `mcp`.
    from referencing import Registry

    def fault_in(arguments: object) -> str | None:
        with suppress(Exception):
            kind = validators.validator_for(schema, Draft202012Validator)
            return str(next(kind(schema, registry=Registry()).iter_errors(arguments)).message)
        return None

    return fault_in
