"""The model provider of the OpenAI Agents plugin holds for every agent."""

import os

import pytest
from agents import Agent, OpenAIProvider, Runner, function_tool

from countermand import Saga, delegation
from countermand.frameworks.openai_agents import SagaPlugin
from countermand.testing import Turn

pytestmark = pytest.mark.heavy


@function_tool
async def ask_clerk() -> str:
    return (await Runner.run(Agent(name="clerk", model="gpt-4o-mini"), "go")).final_output


boss = Agent(name="boss", model="gpt-4o", tools=[ask_clerk])


@delegation
async def asking(saga: Saga) -> str:
    return (await Runner.run(boss, "go")).final_output


async def test_a_sub_agent_in_a_tool_asks_the_same_provider(fleet, model, monkeypatch):
    provider = OpenAIProvider(base_url=os.environ["OPENAI_BASE_URL"], api_key="none")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{os.environ['OPENAI_BASE_URL']}/elsewhere")
    model.turns = [Turn(calls=[("ask_clerk", {})]), Turn("Done.")]
    model.turns_of["gpt-4o-mini"] = [Turn("The clerk's word.")]
    await fleet.serve(asking, SagaPlugin(boss, model_provider=provider, effects={"*": "read_only"}))
    outcome = await (await fleet.start(asking)).outcome()
    assert "The clerk's word." in [artifact.text for artifact in outcome.artifacts]
