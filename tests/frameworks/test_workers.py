"""Agents as a new user writes them, with no list of plugins, on workers in other processes."""

import asyncio
import sys

import pytest
from temporalio.client import Client
from temporalio.worker import Worker

import countermand
from countermand.testing import Turn
from tests.support.fleet import ROOT, effects

pytestmark = pytest.mark.heavy

TOOLS = """
import asyncio, os
from countermand import Effect, Saga, delegation, effect
from tests.frameworks.shop.tools import hold, mail, void

@effect(undo=void, on_cancel="interrupt")
async def pay(amount: int) -> str:
    await hold(amount)
    if "DIES" in os.environ:
        os._exit(1)
    return "paid"
"""
LOOPS = {
    "pydantic_ai": """
from pydantic_ai import Agent
from countermand.frameworks.pydantic_ai import SagaCapability

agent = Agent("openai:gpt-4o", name="teller", tools=[pay, mail], capabilities=[SagaCapability()])

@delegation
async def chat(saga: Saga) -> str:
    return (await agent.run("go")).output
""",
    "openai_agents": """
from agents import Agent, Runner, function_tool

agent = Agent("teller", model="gpt-4o", tools=[function_tool(pay), function_tool(mail)])

async def answer():
    return (await Runner.run(agent, "go")).final_output

@delegation
async def chat(saga: Saga) -> str:
    return await answer()
""",
    "langgraph": """
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from countermand.frameworks.langgraph import steps

steps.MAX_SILENCE = 3

@effect(undo=void)
async def pay(amount: int) -> str:
    "A cancel would wait for this one, and it has ten minutes."
    await hold(amount)
    if "DIES" in os.environ:
        os._exit(1)
    return "paid"

teller = create_agent(ChatOpenAI(model="gpt-4o"), [pay, mail], name="teller")

@delegation
async def chat(saga: Saga) -> str:
    return (await teller.ainvoke({"messages": "go"}))["messages"][-1].text
""",
}


@pytest.mark.rare
async def test_a_model_named_by_a_string_is_imported_before_any_run(model):
    """In a run, the seconds that it takes would count as a deadlock."""
    code = """
import sys
from pydantic_ai import Agent
from countermand import delegation
from countermand.frameworks.pydantic_ai import SagaCapability
from countermand.worker.discovery import discover

@delegation
async def chat(saga) -> None:
    await Agent("openai:gpt-4o", capabilities=[SagaCapability()]).run("go")

assert "pydantic_ai.models.openai" not in sys.modules
discover([chat])
assert "pydantic_ai.models.openai" in sys.modules
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, cwd=ROOT)
    assert await process.wait() == 0


@pytest.mark.parametrize(
    "framework",
    [
        "pydantic_ai",
        *(pytest.param(each, marks=pytest.mark.rare) for each in ("openai_agents", "langgraph")),
    ],
)
async def test_a_tool_whose_worker_dies_is_undone_and_run_again(
    fleet, model, bank, tmp_path, monkeypatch, framework
):
    name = f"teller_{framework}"
    (tmp_path / f"{name}.py").write_text(TOOLS + LOOPS[framework])
    model.turns = [Turn(calls=[("pay", {"amount": 5})]), Turn("Paid.")]
    dying = await fleet.spawn(name, cwd=tmp_path, env={"DIES": "1"}, stderr=asyncio.subprocess.PIPE)
    run = await fleet.start("chat")
    assert b"teller: no effect is declared for mail, so" in await dying.stderr.read()

    monkeypatch.syspath_prepend(tmp_path)
    if framework == "langgraph":  # The module changes it.
        monkeypatch.setattr("countermand.frameworks.langgraph.steps.MAX_SILENCE", 3)
    plugin = countermand.CountermandPlugin(name, config=fleet.config_file)
    temporal = await Client.connect(fleet.temporal.address, plugins=plugin.with_its_plugins())
    async with Worker(temporal, task_queue=fleet.queue):
        outcome = await run.outcome()
    assert (outcome.result, outcome.clean, len(model.entries("send"))) == ("Paid.", True, 2)
    assert (effects(outcome)["pay"], effects(outcome)["pay-2"]) == ("undone", "kept")
    assert [kind for kind, _ in bank.log] == ["hold", "void", "hold"] and bank.balance == 5
