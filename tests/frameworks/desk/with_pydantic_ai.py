"""The desk in Pydantic AI."""

from pydantic_ai import Agent, Tool
from temporalio import activity

from countermand import Saga, delegation
from countermand.frameworks.pydantic_ai import SagaCapability, mcp_tools
from tests.frameworks.desk import tools
from tests.frameworks.desk.tools import CREDIT, credit, refund, refund_sync, to_card

MODEL = "openai-responses:gpt-4o"
TOOLS = [refund, refund_sync, credit, to_card]
clerk = Agent(f"{MODEL}-mini", tools=TOOLS, capabilities=[SagaCapability(CREDIT)])
bare = Agent(MODEL, tools=TOOLS)


async def ask_clerk() -> str:
    return (await clerk.run("go")).output


desk = Agent(
    MODEL,
    name="desk",
    tools=[
        *(*TOOLS, ask_clerk),
        Tool(tools.gated, requires_approval=True),
        Tool(refund, name="here", durable=False),
        *mcp_tools("shop", tools.SHOP, read_only=["echo"], **tools.ASKING),
    ],
    capabilities=[SagaCapability(CREDIT | {"ask_clerk": "read_only"})],
)


@activity.defn
async def whole() -> str:
    return (await bare.run("go")).output


@delegation
async def serve(saga: Saga, route: str) -> None:
    await (saga.step(whole, read_only=True) if route == "step" else desk.run("go"))
    await saga.ask("Done?")
