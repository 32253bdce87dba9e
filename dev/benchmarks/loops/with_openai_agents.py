from agents import Agent, Runner, function_tool

from countermand import Saga, delegation
from dev.benchmarks.loops.tools import look_up

agent = Agent(name="reader", model="gpt-4o", tools=[function_tool(look_up)])


@delegation
async def read(saga: Saga, prompt: str) -> str:
    return str((await Runner.run(agent, prompt, max_turns=100_000)).final_output)
