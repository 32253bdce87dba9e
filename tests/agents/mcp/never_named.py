"""For a worker that is lost after it has sent a call, and before the run has the call's id."""

import asyncio

from countermand.agents.mcp.adapter import MCPAdapter
from countermand.agents.mcp.call import ToolCall


async def _never(*_):
    await asyncio.Event().wait()


ToolCall.accepted = MCPAdapter.find = _never
