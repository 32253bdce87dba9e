"""The OpenAI Agents SDK's loop."""

from agents import Agent, Runner, function_tool
from temporalio.openai_agents import ModelActivityParameters

from countermand import Saga
from countermand.frameworks.openai_agents import SagaPlugin
from dev.chaos.program.delegations import AGENTS, Kept
from dev.chaos.program.effects import TOOLS, kept_in
from dev.chaos.program.loops import TURN
from dev.chaos.program.node import Node

agent = Agent(name="planner", model="gpt-4o", tools=[function_tool(tool) for tool in TOOLS])
PLUGIN = SagaPlugin(agent, model_params=ModelActivityParameters(start_to_close_timeout=TURN))


async def _loop(saga: Saga, node: Node) -> Kept:
    return kept_in((await Runner.run(agent, node.prompt)).to_input_list())


AGENTS["openai_agents"] = _loop
