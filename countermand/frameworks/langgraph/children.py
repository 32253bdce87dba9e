"""Agents, delegations and MCP servers, as tools that run in the workflow."""

from collections.abc import Collection
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool

from countermand import Delegation
from countermand.frameworks.mcp import Listing, Undos, server_tools
from countermand.frameworks.tools import ChildTool, child_tool


def delegate_tool(
    target: str | Delegation[Any, Any],
    description: str | None = None,
    *,
    name: str | None = None,
    **options: Any,
) -> BaseTool:
    """An agent from the config, or a delegation, as a tool. `options` go to `Saga.delegate`."""
    return _as_tool(child_tool(target, description, name, **options))


def mcp_tools(
    agent: str,
    listing: Listing,
    *,
    undos: Undos | None = None,
    approve: Collection[str] = (),
    only: Collection[str] | None = None,
) -> list[BaseTool]:
    """The tools of an MCP server in the config. `listing` is what `probe --json` printed."""
    return [_as_tool(each) for each in server_tools(agent, listing, undos, approve, only)]


def _as_tool(child: ChildTool) -> BaseTool:
    async def call(**arguments: Any) -> str:
        return await child.call(arguments)

    return StructuredTool(
        name=child.name,
        description=child.description,
        args_schema=child.schema,
        coroutine=call,
        metadata={"countermand": True},
    )


def is_child(tool: BaseTool) -> bool:
    return "countermand" in (tool.metadata or {})
