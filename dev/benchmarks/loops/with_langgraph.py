from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from countermand import Saga, delegation
from dev.benchmarks.loops.tools import look_up

agent = create_agent(ChatOpenAI(model="gpt-4o", stream_usage=True), [look_up])


@delegation
async def read(saga: Saga, prompt: str) -> str:
    state = await agent.ainvoke({"messages": [("user", prompt)]}, {"recursion_limit": 100_000})
    return str(state["messages"][-1].text)
