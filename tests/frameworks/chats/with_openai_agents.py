from agents import Agent, Runner, function_tool

from countermand import Saga, delegation
from countermand.frameworks.openai_agents import history
from tests.frameworks.chats import tools

agent = Agent(
    name="clerk",
    model="gpt-4o",
    instructions=tools.SYSTEM,
    tools=[*map(function_tool, tools.TOOLS)],
)


@delegation
async def chat(saga: Saga, text: str) -> str:
    earlier = await history()
    if "title" in text:
        await Runner.run(agent, "say a title")
    if "summary" in text:
        asked = [*earlier, {"role": "user", "content": "say a summary"}]
        await saga.branch(lambda saga: Runner.run(agent, asked))
        earlier = [{"role": "system", "content": "a summary"}]
    return (await Runner.run(agent, [*earlier, {"role": "user", "content": text}])).final_output


@delegation
async def go_on(saga: Saga, messages: list) -> str:
    input = [*await history(messages), {"role": "user", "content": "say next"}]
    return (await Runner.run(agent, input)).final_output
