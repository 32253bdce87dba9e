"""Two graphs of one node that calls a scripted model: an `async def`, and a plain `def`."""

import asyncio

from common import job, work
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import START, MessagesState, StateGraph


class Scripted(BaseChatModel):
    context: str

    @property
    def _llm_type(self):
        return "scripted"

    async def _astream(self, messages, **_):
        name, units, _ = job(messages[-1].text)
        for unit in range(1, units + 1):
            yield chunk(await work(name, unit, self.context))

    def _stream(self, messages, **_):
        name, units, _ = job(messages[-1].text)
        for unit in range(1, units + 1):
            yield chunk(asyncio.run(work(name, unit, self.context)))

    def _generate(self, *_, **__):
        raise NotImplementedError("the scripted model only streams")


def chunk(text):
    return ChatGenerationChunk(message=AIMessageChunk(text))


def model(config):
    return Scripted(context=config["configurable"]["thread_id"])


async def awaits(state, config):
    return {"messages": [await model(config).ainvoke(state["messages"], stream=True)]}


def blocks(state, config):
    return {"messages": [model(config).invoke(state["messages"], stream=True)]}


def graph(node):
    return StateGraph(MessagesState).add_node("count", node).add_edge(START, "count").compile()


awaiting, blocking = graph(awaits), graph(blocks)
