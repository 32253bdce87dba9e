"""What the tests of LangGraph share: tools that keep a log, and ways to run a graph."""

import json
from itertools import pairwise
from typing import Any

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from temporalio import activity

from countermand import Saga, Undo, delegation, effect
from countermand.frameworks.langgraph import SagaPlugin, invoke
from countermand.model.outcome import Step, walk
from countermand.ops.replay import ReplayCheck
from tests.support import steps
from tests.support.fleet import shown


class State(MessagesState, total=False):
    city: str
    answer: Any


def chat(name="gpt-4o", **options):
    return ChatOpenAI(model=name, stream_usage=True, **options)


async def reserve(city: str) -> str:
    """Book a hotel. The first try at a flaky one acts, and then raises."""
    await steps.current.write(f"+{city}")
    if city == "flaky" and steps.current.log.count("+flaky") == 1:
        raise ConnectionError("the reply was lost")
    return f"room in {city}"


@activity.defn
async def release(undo: Undo[dict, Any]) -> None:
    city = undo.input.get("state", undo.input)["city"]
    steps.current.undos[city] = undo
    await steps.current.write(f"-{city}")


@effect(undo=release)
async def hotel(city: str, nights: int = 1) -> str:
    """Book a hotel."""
    return await reserve(city)


@effect(irreversible=True)
async def letter(to: str) -> str:
    """Send a letter."""
    return await mail(to)


async def mail(to: str) -> str:
    """Send a mail."""
    await steps.current.write(f"mail {to}")
    if to == "bad":
        raise ConnectionError("the reply was lost")
    return "sent"


def chain(*nodes, **options):
    """A graph that runs these one after another. Each is a function, or a name and a node."""
    graph = StateGraph(State)
    for node in nodes:
        graph.add_node(*node if isinstance(node, tuple) else [node], **options)
    for earlier, later in pairwise([START, *(n for n in graph.nodes if n[:2] != "__")]):
        graph.add_edge(earlier, later)
    return graph


def loop(tools):
    """As LangGraph's tutorial writes an agent."""
    bound = chat().bind_tools(list(tools.tools_by_name.values()))

    @effect(read_only=True)
    async def think(state):
        return {"messages": [await bound.ainvoke(state["messages"])]}

    graph = chain(think).add_node("tools", tools).add_edge("tools", "think")
    return graph.add_conditional_edges("think", tools_condition)


@delegation
async def plan(saga: Saga, options: dict) -> Any:
    waits = options.pop("wait", False)
    state = await invoke("graph", {"messages": [("user", "go")], "city": "Rome"}, **options)
    if waits:
        await saga.ask("Done?")
    return state["answer"] if "answer" in state else state["messages"][-1].text


async def start(fleet, graph, effects=None, budget=None, **options):
    fleet.sources = plan, SagaPlugin({"graph": graph}, effects=effects)
    await fleet.serve(*fleet.sources)
    return await fleet.start(plan, options, budget=budget)


async def finish(fleet, graph, effects=None, **options):
    return await (await start(fleet, graph, effects, **options)).outcome()


async def asked(run, containing=""):
    """The open question with these words. A run that ends without it fails the test."""

    def has_it(outcome):
        return [each for each in outcome.questions if containing in each.text]

    outcome = await shown(
        run, lambda o: has_it(o) or o.state in ("completed", "failed", "canceled")
    )
    assert has_it(outcome), outcome
    return has_it(outcome)[0].text


async def answer(run, containing, value):
    await asked(run, containing)
    await run.answer(value)


async def cancel_at(run, question="Done?"):
    await asked(run, question)
    await run.cancel()
    return await run.outcome()


def left(outcome):
    """By name, what is left of each step at any depth."""
    return {step.name: step.effect for _, step in walk(outcome) if isinstance(step, Step)}


def heard(model):
    return json.dumps(model.entries("send")[-1].detail["messages"])


async def replay_problem(fleet, run):
    history, config = await (await fleet.handle(run)).fetch_history(), (await fleet.client()).config
    return (await ReplayCheck(list(fleet.sources), config, "default").check(history)).problem
