"""A run of one call to a stdio MCP server: in a session of its own, and on a shared process."""

import asyncio
import statistics
import sys
import time
import uuid

import countermand
from countermand.worker.serve import running
from dev.benchmarks.contenders import Arena
from dev.benchmarks.trials import Figures

_SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("echo", log_level="ERROR")
server.tool(name="echo")(lambda: "echo")
server.run()
"""
_KINDS = {"shared": {"stateless": True}, "cold": {"spares": 0}, "warm": {}}


async def first_call(arena: Arena, rounds: int) -> Figures:
    """Median ms. Between runs there is time for a spare process to start."""
    command = {"mcp": [sys.executable, "-c", _SERVER]}
    config = {"agents": {name: command | settings for name, settings in _KINDS.items()}}
    queue, samples = uuid.uuid4().hex, {name: [] for name in _KINDS}

    client = await countermand.connect(arena.temporal, task_queue=queue, config=config)
    async with running(client, []):
        for _ in range(rounds + 1):
            for name in _KINDS:
                began = time.perf_counter()
                job = {"calls": [{"agent": name, "message": {"tool": "echo"}}]}
                outcome = await (await client.start("fanout", job)).outcome()
                samples[name].append(1000 * (time.perf_counter() - began))
                if outcome.state != "completed":
                    raise RuntimeError(f"the call failed: {outcome.error}")
                await asyncio.sleep(0.5)
            await asyncio.sleep(samples["cold"][-1] / 1000)
    return {name: statistics.median(each[1:]) for name, each in samples.items()}
