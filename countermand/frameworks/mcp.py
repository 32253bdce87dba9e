"""An MCP server's tools, as children that a model can choose."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from countermand import ChildFailed, UsageError, current_saga
from countermand.frameworks.tools import ChildTool

Listing = str | Path | Mapping[str, Any]
Undos = Mapping[str, str | Callable[..., object]]


def server_tools(
    agent: str,
    listing: Listing,
    undos: Undos | None,
    approve: Collection[str],
    only: Collection[str] | None,
) -> list[ChildTool]:
    """A run must replay with the tools that it had, so they come from a file and not the server."""
    tools = _read(agent, listing)
    undos = undos or {}
    named = {*undos, *approve, *(only or ()), *(u for u in undos.values() if isinstance(u, str))}
    if unknown := named - tools.keys():
        raise UsageError(f"{agent} lists no tool {min(unknown)!r} (it has: {', '.join(tools)})")
    return [
        _child(agent, tool, undos.get(name), name in approve)
        for name, tool in tools.items()
        if only is None or name in only
    ]


def _read(agent: str, listing: Listing) -> dict[str, Any]:
    try:
        found = listing if isinstance(listing, Mapping) else json.loads(Path(listing).read_bytes())
        return {tool["name"]: tool for tool in found["tools"]}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"cannot read the tools of {agent} ({error}); save `countermand probe {agent} --json`"
        ) from None


def _child(
    agent: str, tool: Mapping[str, Any], undo: str | Callable[..., object] | None, approve: bool
) -> ChildTool:
    from jsonschema import Draft202012Validator, validators  # These come with the extra `mcp`.
    from referencing import Registry

    name, schema = tool["name"], tool["inputSchema"]
    checker = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    label = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:64]  # What models' APIs take.

    async def call(arguments: dict[str, Any]) -> str:
        # Refused here, a call with wrong arguments needs no undo, which would fail on them too.
        if fault := next(checker.iter_errors(arguments), None):
            return f"Error: {fault.message}"
        saga = current_saga()
        if approve:
            await saga.approve(f"Run {name} with {json.dumps(arguments, ensure_ascii=False)}?")
        reverse: Any = {"tool": undo, "arguments": arguments} if isinstance(undo, str) else undo
        message = {"tool": name, "arguments": arguments}
        try:
            reply = await saga.delegate(agent, message, undo=reverse, default_name=label)
        except ChildFailed as error:
            return f"Error: {error}"
        return reply.text or to_json(reply.data).decode()

    return ChildTool(label, tool.get("description") or name, schema, call)
