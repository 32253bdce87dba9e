"""One model turn under each framework's own Temporal integration.

`python -m dev.benchmarks.rivals.frameworks QUEUE FRAMEWORK default|tuned` is its worker. Tuned, the
activity has a heartbeat time-out of 2 s, so it heartbeats every second.
"""

import asyncio
import os
import sys
from datetime import timedelta
from typing import TypedDict

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

QUEUE, FRAMEWORK, TUNING = sys.argv[1:]
OPTIONS = {"start_to_close_timeout": timedelta(minutes=1)}
if TUNING == "tuned":
    OPTIONS["heartbeat_timeout"] = timedelta(seconds=2)
    OPTIONS["cancellation_type"] = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED


def pydantic_ai():
    from pydantic_ai import Agent
    from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability

    durability = TemporalDurability(model_activity_config=OPTIONS)
    agent = Agent("openai-chat:gpt-4o", name="planner", capabilities=[durability])
    return [PydanticAIPlugin(), AgentPlugin(agent)], lambda: agent.run("go")


def openai_agents():
    from agents import Agent, Runner
    from temporalio.openai_agents import ModelActivityParameters, OpenAIAgentsPlugin

    # Its converter cannot decode a message whose content is plain text.
    prompt = [{"role": "user", "content": [{"type": "input_text", "text": "go"}]}]
    plugin = OpenAIAgentsPlugin(ModelActivityParameters(**OPTIONS))
    return [plugin], lambda: Runner.run(Agent(name="planner", model="gpt-4o"), prompt)


class State(TypedDict):
    text: str


def langgraph():
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, StateGraph
    from temporalio.langgraph import LangGraphPlugin, graph

    chat = ChatOpenAI(model="gpt-4o")

    async def model(state: State) -> State:
        turn = asyncio.ensure_future(chat.ainvoke(state["text"]))
        try:
            while not (await asyncio.wait([turn], timeout=1))[0]:
                if TUNING == "tuned":
                    activity.heartbeat()
            return {"text": turn.result().text}
        finally:
            turn.cancel()

    model.__module__, model.__qualname__ = "rivals", "model"  # The plugin refuses a closure.
    builder = StateGraph(State).add_node(model, metadata={"execute_in": "activity", **OPTIONS})
    plugin = LangGraphPlugin({"planner": builder.add_edge(START, "model")})
    return [plugin], lambda: graph("planner").compile().ainvoke({"text": "go"})


PLUGINS, answer = globals()[FRAMEWORK]()


@workflow.defn(name="plan")
class Plan:
    @workflow.run
    async def run(self) -> None:
        await answer()


async def main() -> None:
    throttle = {"max_heartbeat_throttle_interval": timedelta(milliseconds=100)}
    async with Worker(
        await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=PLUGINS),
        task_queue=QUEUE,
        workflows=[Plan],
        workflow_runner=UnsandboxedWorkflowRunner(),
        **(throttle if TUNING == "tuned" else {}),
    ):
        print("ready", flush=True)
        await asyncio.Event().wait()


asyncio.run(main())
