"""Agents, delegations and MCP servers, as tools that run in the workflow."""

from typing import Any, Unpack

from langchain_core.tools import BaseTool, StructuredTool

from countermand import Delegation
from countermand.frameworks.mcp import Declarations, Listing, server_tools
from countermand.frameworks.mcp_results import for_langchain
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


def mcp_tools(agent: str, listing: Listing, **declared: Unpack[Declarations]) -> list[BaseTool]:
    """The tools of an MCP server in the config. `listing` is what `probe --json` printed."""
    return [_as_tool(each) for each in server_tools(agent, listing, for_langchain, **declared)]


class _ArgumentsAsGiven(StructuredTool):
    """As keywords, LangChain would overwrite those called `config` or `run_manager`."""

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        return (tool_input,), {}


def _as_tool(child: ChildTool) -> BaseTool:
    async def call(arguments: dict[str, Any]) -> Any:
        return await child.call(arguments)

    return _ArgumentsAsGiven(
        name=child.name,
        description=child.description,
        args_schema=child.schema,
        coroutine=call,
        metadata={"countermand": True},
    )


def is_child(tool: BaseTool) -> bool:
    return "countermand" in (tool.metadata or {})
