from pydantic_ai import Agent, UsageLimits

from countermand import Saga, delegation
from countermand.frameworks.pydantic_ai import SagaCapability
from dev.benchmarks.loops.tools import look_up

agent = Agent("openai-chat:gpt-4o", name="reader", tools=[look_up], capabilities=[SagaCapability()])


@delegation
async def read(saga: Saga, prompt: str) -> str:
    return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=None))).output
