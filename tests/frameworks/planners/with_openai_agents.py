import asyncio

from agents import Agent, Runner, function_tool

from countermand import Saga, delegation
from countermand.frameworks.openai_agents import SagaPlugin, delegate_tool, mcp_tools
from tests.frameworks.planners import tools

agent = Agent(
    name="planner",
    model="gpt-4o",
    tools=[
        *map(function_tool, (tools.book, tools.mail, tools.whoami)),
        *(delegate_tool("airline"), delegate_tool(tools.excursion)),
        *mcp_tools("hotel", tools.HOTEL, undos={"reserve": "release"}, only=["reserve"]),
        *mcp_tools("shop", tools.SHOP, **tools.SHOP_EFFECTS),
    ],
)
PLUGINS = [SagaPlugin(agent, effects=tools.EFFECTS)]


async def answer(prompt):
    return (await Runner.run(agent, prompt)).final_output


@delegation
async def plan(saga: Saga, prompt: str) -> str:
    while True:
        try:
            return await answer(prompt)
        except (Exception, asyncio.CancelledError):
            if prompt != "stubborn":
                raise
