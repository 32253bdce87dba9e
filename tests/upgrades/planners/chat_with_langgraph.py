from langchain.agents import create_agent
from langchain_core.tools import ToolException, tool
from langchain_openai import ChatOpenAI
from langgraph.types import interrupt

from countermand import Saga, delegation, effect
from countermand.frameworks.langgraph import history, mcp_tools
from tests.upgrades.planners import desk


@tool
@effect(undo=desk.take_back)
async def haggle(amount: int) -> str:
    """Its failure comes back as a value."""
    raise ToolException("too little")


@effect(read_only=True)
async def gated(amount: int) -> str:
    """It pauses for an answer."""
    return str(interrupt("Is gated to go on?"))


haggle.handle_tool_error = True
agent = create_agent(
    ChatOpenAI(model="gpt-4o"),
    [
        *(desk.charge, desk.refund, haggle, gated),
        *mcp_tools("shop", desk.SHOP, approve=True, on_decline="continue"),
    ],
)
watched = create_agent(ChatOpenAI(model="gpt-4o"), [desk.gated], interrupt_before=["tools"])


@delegation
async def chat(saga: Saga, text: str) -> str:
    said = {"messages": [*await history(), ("user", text)]}
    return (await (watched if text == "watch" else agent).ainvoke(said))["messages"][-1].text
