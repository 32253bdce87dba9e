import asyncio

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from countermand import Saga, delegation
from countermand.frameworks.langgraph import SagaPlugin, delegate_tool, invoke, mcp_tools
from tests.frameworks.planners import tools

agent = create_agent(
    ChatOpenAI(model="gpt-4o", stream_usage=True),
    [
        *(tools.book, tools.mail, tools.whoami),
        *(delegate_tool("airline"), delegate_tool(tools.excursion)),
        *mcp_tools("hotel", tools.HOTEL, undos={"reserve": "release"}, only=["reserve"]),
        *mcp_tools("shop", tools.SHOP, **tools.SHOP_EFFECTS),
    ],
)
PLUGINS = [SagaPlugin({"planner": agent}, effects=tools.EFFECTS)]


async def answer(prompt):
    return (await invoke("planner", {"messages": [("user", prompt)]}))["messages"][-1].text


@delegation
async def plan(saga: Saga, prompt: str) -> str:
    while True:
        try:
            return await answer(prompt)
        except (Exception, asyncio.CancelledError):
            if prompt != "stubborn":
                raise
