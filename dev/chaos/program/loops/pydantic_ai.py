"""Pydantic AI's loop."""

from pydantic_ai import Agent
from pydantic_ai.durable_exec.temporal import TemporalDurability

from countermand import Saga
from countermand.frameworks.pydantic_ai import SagaCapability
from dev.chaos.program.delegations import AGENTS, Kept
from dev.chaos.program.effects import TOOLS, kept_in
from dev.chaos.program.loops import TURN
from dev.chaos.program.node import Node

_turns = TemporalDurability(model_activity_config={"start_to_close_timeout": TURN})
agent = Agent("openai:gpt-4o", name="planner", tools=TOOLS, capabilities=[_turns, SagaCapability()])


async def _loop(saga: Saga, node: Node) -> Kept:
    return kept_in((await agent.run(node.prompt)).all_messages_json())


AGENTS["pydantic_ai"] = _loop
