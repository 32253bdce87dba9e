"""Other people's MCP servers in whole runs, judged by their own logs and files."""

import contextlib
from pathlib import Path

import pytest

from tests.agents.mcp.servers import Served, call, is_alive, over_http, tool
from tests.support.fleet import shown, stops

PEERS = Path(__file__).with_name("peers")


@pytest.fixture
async def serve(fleet, python, quiet, tmp_path):
    commands = {
        "fastmcp": [str(python), str(PEERS / "fast.py")],
        "typescript": ["node", str(PEERS / "server.cjs")],
    }
    async with contextlib.AsyncExitStack() as stack:

        async def serve(server, transport):
            log = tmp_path / "log"
            served = Served(log, {"mcp": [*commands[server], str(log)], "env": quiet})
            if transport == "http":
                served = await stack.enter_async_context(over_http(commands[server], log, quiet))
            fleet.config["agents"]["server"] = {**served.settings, "cancel_timeout": 3, "spares": 0}
            return served

        yield serve


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("server", ["fastmcp", "typescript"])
async def test_a_call_and_a_task_complete_and_are_cancelled(fleet, serve, server, transport):
    served = await serve(server, transport)
    for name in ("work", "job"):
        run = await fleet.start(call, tool(name, name="quick", seconds=0.1))
        outcome = await run.outcome()
        assert (outcome.error, outcome.result["text"]) == (None, "worked")

        run = await fleet.start(call, tool(name, name=name), grace=600)
        process = await served.reached("start", name)
        await run.cancel()
        outcome = await run.outcome()
        if transport == "stdio":
            assert outcome.clean and not is_alive(process)
        else:
            await served.reached("stop", name)
            is_shown = (server, name) == ("fastmcp", "job")  # Only that is a task of the new era.
            assert stops(outcome) == {"server": "confirmed" if is_shown else "unconfirmed"}


async def test_another_worker_takes_over_a_task_and_can_cancel_it(fleet, serve):
    served = await serve("fastmcp", "http")
    worker = await fleet.spawn("tests.agents.mcp.servers")
    client = await fleet.client()
    # A server's first task is slow to begin, and one that is named late cannot be taken over.
    await (await client.start(call, tool("job", name="first", seconds=0.1))).outcome()
    run = await client.start(call, tool("job", name="it"), grace=60)
    await served.reached("start", "it")
    await shown(run, lambda outcome: outcome.children and outcome.children[0].task_id)
    worker.kill()
    await fleet.serve(call)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, stops(outcome)) == (True, {"server": "confirmed"})
    await served.reached("stop", "it")
    assert served.names("start") == ["first", "it"]
