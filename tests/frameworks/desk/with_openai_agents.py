"""The desk in the OpenAI Agents SDK."""

from agents import Agent, Runner, function_tool
from temporalio import activity

from countermand import Effect, Saga, delegation
from countermand.frameworks.openai_agents import SagaPlugin, mcp_tools
from tests.frameworks.desk import tools
from tests.frameworks.desk.tools import CREDIT, credit, refund, refund_sync, to_card

TOOLS = [*map(function_tool, (refund, refund_sync, credit, to_card))]
clerk = Agent(name="clerk", model="gpt-4o-mini", tools=TOOLS)
bare = Agent(name="bare", model="gpt-4o", tools=TOOLS)


async def ask_clerk() -> str:
    return (await Runner.run(clerk, "go")).final_output


desk = Agent(
    name="desk",
    model="gpt-4o",
    tools=[
        *(*TOOLS, function_tool(ask_clerk)),
        function_tool(tools.gated, needs_approval=True),
        function_tool(refund, name_override="here"),
        *mcp_tools("shop", tools.SHOP, read_only=["echo"], **tools.ASKING),
    ],
)
PLUGIN = SagaPlugin(
    desk, effects=CREDIT | {"ask_clerk": "read_only", "here": Effect(in_workflow=True)}
)


@activity.defn
async def whole() -> str:
    return (await Runner.run(bare, "go")).final_output


@delegation
async def serve(saga: Saga, route: str) -> None:
    await (saga.step(whole, read_only=True) if route == "step" else Runner.run(desk, "go"))
    await saga.ask("Done?")
