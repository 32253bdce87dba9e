"""LangGraph's loop."""

from langchain.agents import create_agent

from countermand import Effect, Saga
from countermand.frameworks.langgraph import SagaPlugin
from dev.chaos.program.delegations import AGENTS, Kept
from dev.chaos.program.effects import TOOLS, kept_in
from dev.chaos.program.loops import TURN
from dev.chaos.program.node import Node

agent = create_agent("openai:gpt-4o", TOOLS)
PLUGIN = SagaPlugin({"planner": agent}, effects={"model": Effect(read_only=True, timeout=TURN)})


async def _loop(saga: Saga, node: Node) -> Kept:
    state = await agent.ainvoke({"messages": [{"role": "user", "content": node.prompt}]})
    return kept_in([message.text for message in state["messages"]])


AGENTS["langgraph"] = _loop
