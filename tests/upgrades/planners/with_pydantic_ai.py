from pydantic_ai import Agent
from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability

from countermand import Saga, delegation
from countermand.frameworks.pydantic_ai import SagaCapability, delegate_tool
from tests.upgrades.planners import tools

agent = Agent(
    "openai-chat:gpt-4o",
    name="planner",
    tools=[
        *(tools.book, tools.search, tools.mail),
        *(delegate_tool("agent"), delegate_tool(tools.excursion)),
    ],
    capabilities=[TemporalDurability(), SagaCapability(tools.EFFECTS)],
)
PLUGINS = [PydanticAIPlugin(), AgentPlugin(agent)]


@delegation
async def plan(saga: Saga, wish: str) -> str:
    return (await agent.run(wish)).output
