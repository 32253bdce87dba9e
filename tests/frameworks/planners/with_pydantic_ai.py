import asyncio
from datetime import timedelta

from pydantic_ai import Agent, Tool
from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability
from temporalio.common import RetryPolicy

from countermand import Saga, delegation
from countermand.frameworks.pydantic_ai import SagaCapability, delegate_tool, mcp_tools
from tests.frameworks.planners import tools

ONCE = {
    "start_to_close_timeout": timedelta(minutes=1),
    "retry_policy": RetryPolicy(maximum_attempts=2),
}
agent = Agent(
    "openai-chat:gpt-4o",
    name="planner",
    tools=[
        *(tools.book, tools.mail, Tool(tools.whoami, metadata={"temporal": False})),
        *(delegate_tool("airline"), delegate_tool(tools.excursion)),
        *mcp_tools("hotel", tools.HOTEL, undos={"reserve": "release"}, only=["reserve"]),
        *mcp_tools("shop", tools.SHOP, **tools.SHOP_EFFECTS),
    ],
    capabilities=[
        TemporalDurability(activity_config=ONCE, model_activity_config={"heartbeat_timeout": None}),
        SagaCapability(tools.EFFECTS),
    ],
)
PLUGINS = [PydanticAIPlugin(), AgentPlugin(agent)]


async def answer(prompt):
    return (await agent.run(prompt)).output


@delegation
async def plan(saga: Saga, prompt: str) -> str:
    while True:
        try:
            return await answer(prompt)
        except (Exception, asyncio.CancelledError):
            if prompt != "stubborn":
                raise
