from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph

from countermand import Saga, delegation, effect
from countermand.frameworks.langgraph import history
from tests.frameworks.chats import tools

agent = create_agent(ChatOpenAI(model="gpt-4o"), tools.TOOLS, system_prompt=tools.SYSTEM)
model = ChatOpenAI(model="gpt-4o").bind_tools(tools.TOOLS)


@effect(read_only=True)
async def think(state: MessagesState):
    return {"messages": [await model.ainvoke([("system", tools.SYSTEM), *state["messages"]])]}


@effect(read_only=True)
async def act(state: MessagesState):
    calls = state["messages"][-1].tool_calls
    results = [(each["id"], await tools.refund(**each["args"])) for each in calls]
    return {"messages": [ToolMessage(result, tool_call_id=id) for id, result in results]}


def route(state):
    return "act" if state["messages"][-1].tool_calls else END


by_hand = StateGraph(MessagesState).add_node(think).add_node(act).add_edge(START, "think")
by_hand = by_hand.add_conditional_edges("think", route).add_edge("act", "think").compile()


@delegation
async def chat(saga: Saga, text: str) -> str:
    earlier = await history()
    if "title" in text:
        await agent.ainvoke({"messages": "say a title"})
    if "summary" in text:
        await saga.branch(
            lambda _: agent.ainvoke({"messages": [*earlier, ("user", "say a summary")]})
        )
        earlier = [("system", "a summary")]
    graph = by_hand if "by-hand" in saga.labels else agent
    return (await graph.ainvoke({"messages": [*earlier, ("user", text)]}))["messages"][-1].text


@delegation
async def go_on(saga: Saga, messages: list) -> str:
    input = {"messages": [*await history(messages), ("user", "say next")]}
    return (await agent.ainvoke(input))["messages"][-1].text
