from agents import Agent, Runner, function_tool

from countermand import Saga, delegation, effect
from countermand.frameworks.openai_agents import history, mcp_tools
from tests.upgrades.planners import desk


@effect(read_only=True)
async def haggle(amount: int) -> str:
    """It has the framework's own time-out."""
    return "too little"


agent = Agent(
    name="desk",
    model="gpt-4o",
    tools=[
        *map(function_tool, (desk.charge, desk.refund)),
        *(function_tool(haggle, timeout=60), function_tool(desk.gated, needs_approval=True)),
        *mcp_tools("shop", desk.SHOP, approve=True, on_decline="continue"),
    ],
)


@delegation
async def chat(saga: Saga, text: str) -> str:
    said = [*await history(), {"role": "user", "content": text}]
    return (await Runner.run(agent, said)).final_output
