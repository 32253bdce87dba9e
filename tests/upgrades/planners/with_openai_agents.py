from agents import Agent, Runner, function_tool

from countermand import Saga, delegation
from countermand.frameworks.openai_agents import SagaPlugin, delegate_tool
from tests.upgrades.planners import tools

agent = Agent(
    name="planner",
    model="gpt-4o",
    tools=[
        *map(function_tool, (tools.book, tools.search, tools.mail)),
        *(delegate_tool("agent"), delegate_tool(tools.excursion)),
    ],
)
PLUGIN = SagaPlugin(agent, effects=tools.EFFECTS)


@delegation
async def plan(saga: Saga, wish: str) -> str:
    return (await Runner.run(agent, wish)).final_output
