import contextlib

import pytest

from tests.agents.mcp.servers import SHOP, Served, over_http


@pytest.fixture
async def shop(fleet, tmp_path):
    """Makes the server that keeps state the agent `server`."""
    async with contextlib.AsyncExitStack() as stack:

        async def shop(transport="stdio", **settings):
            log = tmp_path / "log"
            served = Served(log, {"mcp": [*SHOP, str(log)]})
            if transport == "http":
                served = await stack.enter_async_context(over_http(SHOP, log))
            fleet.config["agents"]["server"] = served.settings | settings
            return served

        yield shop
