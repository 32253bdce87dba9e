"""In the OpenAI Agents SDK, the tools of Temporal's own MCP client follow our rules."""

import json

import pytest
from agents import Agent, Runner
from agents.mcp import MCPServerStdio
from temporalio import activity
from temporalio.openai_agents.workflow import temporal_mcp_server

from countermand import Effect, Saga, Undo, delegation
from countermand.frameworks.openai_agents import SagaPlugin
from countermand.testing import Turn
from tests.agents.mcp.servers import COMMAND
from tests.support import steps
from tests.support.fleet import effects, shown

pytest.importorskip("temporalio.mcp")
pytestmark = pytest.mark.heavy


@activity.defn
async def release(undo: Undo[dict, object]) -> None:
    await steps.current.write(f"-{undo.input['name']}")


@delegation
async def stay(saga: Saga) -> str:
    agent = Agent(name="clerk", model="gpt-4o", mcp_servers=[temporal_mcp_server("hotel")])
    return (await Runner.run(agent, "go")).final_output


async def test_each_call_is_made_once_and_is_undone_or_unknown(fleet, model, book, tmp_path):
    log = tmp_path / "log"

    def hotel():
        command = {"command": COMMAND[0], "args": [*COMMAND[1:], str(log)]}
        return MCPServerStdio(command, client_session_timeout_seconds=60)

    declared = {"reserve": Effect(undo=release)}
    await fleet.serve(stay, release, SagaPlugin(effects=declared, mcp_servers={"hotel": hotel}))
    calls = [("reserve", {"name": "a"}), ("release", {"name": "b"}), ("refuse", {}), ("die", {})]
    model.turns = [*(Turn(calls=[call]) for call in calls), Turn("Let me see", hold=True)]
    run = await fleet.start(stay)
    await shown(run, lambda now: now.error or model.entries("chunk", "turn 5"))
    await run.cancel()
    outcome = await run.outcome()
    left = {name: effect for name, effect in effects(outcome).items() if "model" not in name}
    del left["temporalio.mcp.hotel.list-tools"]
    assert left == {"reserve": "undone", **dict.fromkeys(["release", "refuse", "die"], "unknown")}
    assert not outcome.clean and book.log == ["-a"]
    made = [json.loads(line)[:2] for line in log.read_text().splitlines()]
    assert made == [["book", "a"], ["release", "b"], ["start", "die"]]


@pytest.mark.rare
async def test_a_resumed_loop_reuses_its_calls(fleet, model, book, tmp_path):
    command = {"command": COMMAND[0], "args": [*COMMAND[1:], str(tmp_path / "log")]}
    servers = {"hotel": lambda: MCPServerStdio(command, client_session_timeout_seconds=60)}
    declared = {"reserve": Effect(undo=release)}
    await fleet.serve(stay, release, SagaPlugin(effects=declared, mcp_servers=servers))
    model.turns = [Turn(calls=[("reserve", {"name": "a"})]), Turn("Done.", hold=True)]
    run = await fleet.start(stay)
    await shown(run, lambda now: now.error or model.entries("chunk", "turn 2"))
    await run.cancel(keep=True)
    await run.outcome()
    model.release()
    assert (await (await run.resume()).outcome()).result == "Done." and not book.log
    assert len((tmp_path / "log").read_text().splitlines()) == 1
    assert len(model.entries("send", "turn 1")) == 1
