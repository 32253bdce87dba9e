"""Pydantic AI's loop."""

from pydantic_ai import Agent

from countermand import Saga
from countermand.frameworks.pydantic_ai import SagaCapability
from dev.chaos.program.delegations import AGENTS, Kept
from dev.chaos.program.effects import TOOLS, kept_in
from dev.chaos.program.node import Node

agent = Agent("openai:gpt-4o", name="planner", tools=TOOLS, capabilities=[SagaCapability()])


async def _loop(saga: Saga, node: Node) -> Kept:
    return kept_in((await agent.run(node.prompt)).all_messages_json())


AGENTS["pydantic_ai"] = _loop
