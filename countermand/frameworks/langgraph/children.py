"""Agents, delegations and MCP servers, as tools that run in the workflow."""

from typing import Any

from langchain_core.tools import BaseTool, StructuredTool

from countermand import Part
from countermand.frameworks.children import ChildTool, ChildTools


class _ArgumentsAsGiven(StructuredTool):
    """As keywords, LangChain would overwrite those called `config` or `run_manager`."""

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        return (tool_input,), {}


class _Children(ChildTools[BaseTool]):
    def as_tool(self, child: ChildTool) -> BaseTool:
        async def call(arguments: dict[str, Any]) -> Any:
            return await child.call(arguments)

        return _ArgumentsAsGiven(
            name=child.name,
            description=child.description,
            args_schema=child.schema,
            coroutine=call,
            metadata={"countermand": True},
        )

    def block(self, each: str | Part) -> dict[str, Any]:
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return {"type": "image", "base64": each.raw, "mime_type": each.media_type}


delegate_tool, mcp_tools = _Children().delegate_tool, _Children().mcp_tools


def is_child(tool: BaseTool) -> bool:
    return "countermand" in (tool.metadata or {})
