from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from countermand import Saga, delegation

agent = create_agent(ChatOpenAI(model="smollm2"))


@delegation
async def tell(saga: Saga, wish: str) -> str:
    return (await agent.ainvoke({"messages": wish}))["messages"][-1].text
