from pydantic_ai import Agent, ModelRetry, Tool

from countermand import Saga, delegation, effect
from countermand.frameworks.pydantic_ai import SagaCapability, history, mcp_tools
from tests.upgrades.planners import desk


@effect(undo=desk.take_back)
async def haggle(amount: int) -> str:
    """Its failure comes back as a value."""
    raise ModelRetry("too little")


agent = Agent(
    "openai-chat:gpt-4o",
    name="desk",
    tools=[
        *(desk.charge, desk.refund, haggle, Tool(desk.gated, requires_approval=True)),
        *mcp_tools("shop", desk.SHOP, approve=True, on_decline="continue"),
    ],
    capabilities=[SagaCapability()],
)


@delegation
async def chat(saga: Saga, text: str) -> str:
    return (await agent.run(text, message_history=await history())).output
