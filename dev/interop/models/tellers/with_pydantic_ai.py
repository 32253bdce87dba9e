from pydantic_ai import Agent

from countermand import Saga, delegation
from countermand.frameworks.pydantic_ai import SagaCapability

agent = Agent("openai-chat:smollm2", name="teller", capabilities=[SagaCapability()])


@delegation
async def tell(saga: Saga, wish: str) -> str:
    return (await agent.run(wish)).output
