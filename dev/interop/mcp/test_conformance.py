"""The official conformance suite, against delegations that stand for the tools it calls."""

import asyncio
import re

from countermand.gateway.app import Gateway, serving
from dev.interop.environments import conda_program
from dev.interop.mcp.conformance_tools import TOOLS


async def test_the_count_that_the_manual_gives(fleet, modules, quiet, tmp_path):
    await fleet.serve(*TOOLS)
    node = conda_program("nodejs=22.22.3", "node")
    suite = modules / "@modelcontextprotocol/conformance/dist/index.js"
    async with serving(Gateway(await fleet.client(), TOOLS), "127.0.0.1", 0) as address:
        arguments = ["server", "--url", f"{address}/mcp", "--suite", "all"]
        process = await asyncio.create_subprocess_exec(
            node, suite, *arguments, env=quiet, cwd=tmp_path, stdout=asyncio.subprocess.PIPE
        )
        report = (await process.communicate())[0].decode()
    assert re.findall(r"Total: .*", report) == ["Total: 149 passed, 48 failed"], report[-5000:]
