from agents import Agent, Runner

from countermand import Saga, delegation

agent = Agent(name="teller", model="smollm2")


@delegation
async def tell(saga: Saga, wish: str) -> str:
    return (await Runner.run(agent, wish)).final_output
