"""Our MCP server under other people's hosts, and under our own client."""

import asyncio
import json
from pathlib import Path

import pytest

from countermand import Saga, delegation
from countermand.gateway.app import Gateway, serving
from countermand.testing import Behaviour
from tests.agents.mcp.servers import call, tool
from tests.support.fleet import eventually, shown
from tests.support.steps import ask, do

PEERS = Path(__file__).with_name("peers")


@delegation
async def visit(saga: Saga, act: str) -> str:
    """Visit a place."""
    await do(saga, act)
    await ask(saga, act + "-guide")
    await saga.approve("Go in?")
    return "welcome"


@pytest.fixture
async def url(fleet, agent):
    agent.when = {"cancel": Behaviour(then="wait")}
    async with serving(Gateway(await fleet.client(), [visit]), "127.0.0.1", 0) as address:
        yield f"{address}/mcp"


async def test_the_typescript_sdk_approves_one_call_and_cancels_another(
    fleet, url, agent, book, quiet
):
    await fleet.serve(visit)
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    host = await asyncio.create_subprocess_exec("node", PEERS / "host.cjs", url, env=quiet, **pipes)
    try:
        assert json.loads(await host.stdout.readline())["result"] == "welcome"
        await agent.wait_for("started", 2)
        host.stdin.write(b"\n")
        await eventually(lambda: book.log == ["+finish", "+cancel", "-cancel"])
        assert not agent.working
    finally:
        host.kill()
        await host.wait()


async def test_a_run_calls_another_gateways_delegation_as_a_task(fleet, url, agent, book):
    fleet.config["agents"]["server"] = {"mcp": url}
    fleet.config_file.unlink()
    await fleet.serve(visit, call)
    run = await fleet.start(call, tool("visit", act="finish"))
    await shown(run, lambda outcome: outcome.questions)
    await run.answer("yes")
    assert (await run.outcome()).result["data"]["result"] == "welcome"

    for failing, is_clean in [(set(), True), ({"-cancel"}, False)]:
        book.failing, started = failing, len(agent.entries("started"))
        run = await fleet.start(call, tool("visit", act="cancel"))
        await agent.wait_for("started", started + 1)
        await run.cancel()
        outcome = await run.outcome()
        assert outcome.clean is is_clean and not agent.working
    assert "cancel is undo-failed" in outcome.children[0].detail
