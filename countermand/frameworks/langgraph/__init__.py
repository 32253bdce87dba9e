"""LangGraph: `invoke` a graph in a delegation, and each node and each call of a tool is a step."""

from countermand.frameworks.langgraph.children import delegate_tool, mcp_tools
from countermand.frameworks.langgraph.messages import history
from countermand.frameworks.langgraph.plugin import SagaPlugin, plugins_for
from countermand.frameworks.langgraph.running import invoke

__all__ = ["SagaPlugin", "delegate_tool", "history", "invoke", "mcp_tools", "plugins_for"]
