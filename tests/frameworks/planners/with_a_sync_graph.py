"""A graph as LangGraph's own tutorial writes one: a sync node, and a ToolNode for all calls."""

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from countermand import Saga, delegation
from countermand.frameworks.langgraph import SagaPlugin, invoke
from tests.frameworks.planners import tools

book = tool(tools.book)
chat = ChatOpenAI(model="gpt-4o", stream_usage=True).bind_tools([book])


def model(state: MessagesState):
    return {"messages": [chat.invoke(state["messages"])]}


graph = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([book]))
graph.add_edge(START, "model").add_edge("tools", "model")
graph.add_conditional_edges("model", tools_condition)
EFFECTS = {"book": tools.EFFECTS["book"], "*": "read_only"}
PLUGINS = [SagaPlugin({"planner": graph}, effects=EFFECTS)]


@delegation
async def plan(saga: Saga, prompt: str) -> str:
    return (await invoke("planner", {"messages": [("user", prompt)]}))["messages"][-1].text
