from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from countermand import Saga, delegation
from countermand.frameworks.langgraph import history
from tests.frameworks.chats import tools

agent = create_agent(ChatOpenAI(model="gpt-4o"), tools.TOOLS, system_prompt=tools.SYSTEM)


@delegation
async def chat(saga: Saga, text: str) -> str:
    earlier = await history()
    if "title" in text:
        await agent.ainvoke({"messages": "say a title"})
    return (await agent.ainvoke({"messages": [*earlier, ("user", text)]}))["messages"][-1].text


@delegation
async def go_on(saga: Saga, messages: list) -> str:
    input = {"messages": [*await history(messages), ("user", "say next")]}
    return (await agent.ainvoke(input))["messages"][-1].text
