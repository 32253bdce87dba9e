"""The desk in LangGraph."""

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from temporalio import activity

from countermand import Effect, Saga, delegation
from countermand.frameworks.langgraph import SagaPlugin, invoke, mcp_tools
from tests.frameworks.desk import tools
from tests.frameworks.desk.tools import CREDIT, credit, refund, refund_sync, to_card
from tests.frameworks.graphs import chat

GO = {"messages": [("user", "go")]}
TOOLS = [refund, refund_sync, credit, to_card]
clerk = create_agent(chat("gpt-4o-mini"), TOOLS)


async def ask_clerk() -> str:
    """Ask the clerk."""
    return (await clerk.ainvoke(GO))["messages"][-1].text


SHOP = mcp_tools("shop", tools.SHOP, read_only=["echo"], **tools.ASKING)
PLUGIN = SagaPlugin(
    {
        "loop": create_agent(chat(), [*TOOLS, ask_clerk, tool("here")(refund), *SHOP]),
        "middleware": create_agent(chat(), TOOLS, middleware=[HumanInTheLoopMiddleware({})]),
    },
    effects=CREDIT | {"ask_clerk": "read_only", "here": Effect(in_workflow=True)},
)


@activity.defn
async def whole() -> str:
    return (await create_agent(chat(), TOOLS).ainvoke(GO))["messages"][-1].text


@delegation
async def serve(saga: Saga, route: str) -> None:
    await (saga.step(whole, read_only=True) if route == "step" else invoke(route, GO))
    await saga.ask("Done?")
