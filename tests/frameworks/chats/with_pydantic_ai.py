from pydantic_ai import Agent

from countermand import Saga, delegation
from countermand.frameworks.pydantic_ai import SagaCapability, history
from tests.frameworks.chats import tools

agent = Agent(
    "openai-chat:gpt-4o",
    name="clerk",
    system_prompt=tools.SYSTEM,
    tools=tools.TOOLS,
    capabilities=[SagaCapability()],
)


@delegation
async def chat(saga: Saga, text: str) -> str:
    earlier = await history()
    if "title" in text:
        await agent.run("say a title")
    if "summary" in text:
        await saga.branch(lambda saga: agent.run("say a summary", message_history=earlier))
    if "stream" in text:
        async with agent.run_stream(text, message_history=earlier) as result:
            return await result.get_output()
    return (await agent.run(text, message_history=earlier)).output


@delegation
async def go_on(saga: Saga, messages: list) -> str:
    return (await agent.run("say next", message_history=await history(messages))).output
