from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from countermand import Saga, delegation
from countermand.frameworks.langgraph import SagaPlugin, delegate_tool, invoke
from tests.upgrades.planners import tools

agent = create_agent(
    ChatOpenAI(model="gpt-4o", stream_usage=True),
    [tools.book, tools.search, tools.mail, delegate_tool("agent"), delegate_tool(tools.excursion)],
)
PLUGIN = SagaPlugin({"planner": agent}, effects=tools.EFFECTS)


@delegation
async def plan(saga: Saga, wish: str) -> str:
    return (await invoke("planner", {"messages": [("user", wish)]}))["messages"][-1].text
