"""A stopped graph goes on, whatever its shape, and only what it would see again is reused."""

import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.messages import RemoveMessage
from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt

from countermand import Effect, effect
from countermand.frameworks.langgraph import SagaPlugin
from countermand.testing import Turn
from tests.frameworks.graphs import (
    answer,
    asked,
    chain,
    chat,
    hotel,
    mail,
    plan,
    release,
    replay_problem,
    reserve,
    start,
)
from tests.support.fleet import eventually, shown

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("model", "book")]
HOTELS = [*(Turn(calls=[("hotel", {"city": city})]) for city in ("Oslo", "Bern")), Turn("Done.")]


async def resumed(run, *input, keep=True):
    """Stop it at its last question, and give the run that has come to that question again."""
    await asked(run, "Done?")
    await run.cancel(keep=keep)
    assert (await run.outcome()).clean
    return await run.resume(*input)


async def result(run):
    now = await shown(run, lambda now: now.questions or now.error)
    assert [each.text for each in now.questions] == ["Done?"], now
    await run.answer("yes")
    return (await run.outcome()).result


@effect(undo=release)
async def stay(state):
    return {"messages": [await reserve(state["city"])]}


async def test_a_reused_result_names_this_runs_messages(fleet, book):
    async def forget(state):
        await mail("forget")
        return {"messages": [RemoveMessage(state["messages"][0].id), *state["messages"][1:]]}

    async def count(state):
        await mail("count")
        return {"answer": [each.text for each in state["messages"]]}

    graph = chain(("inner", chain(stay).compile()), forget, count)
    new = await resumed(await start(fleet, graph, {"*": "irreversible"}, wait=True))
    assert await result(new) == ["room in Rome"]
    assert book.log == ["+Rome", "mail forget", "mail count"]
    assert await replay_problem(fleet, new) is None


class Tour(TypedDict, total=False):
    answer: Annotated[list, operator.add]


async def test_branches_are_reused_in_whatever_order_they_had_run(fleet, book):
    async def first(state):
        await mail(state["city"])

    async def second(state):
        return {"answer": [await reserve(state["city"])]}

    class Leg(Tour):
        city: str

    leg = StateGraph(Leg, output_schema=Tour).add_sequence([first, second]).add_edge(START, "first")
    graph = StateGraph(Tour).add_node("leg", leg.compile())
    graph.add_conditional_edges(START, lambda _: [Send("leg", {"city": c}) for c in "AB"])
    book.hold("mail A")
    run = await start(fleet, graph, {"second": Effect(undo=release), "*": "read_only"}, wait=True)
    await eventually(lambda: "+B" in book.log)
    book.release()
    assert await result(await resumed(run)) == ["room in A", "room in B"]
    assert book.log == ["mail B", "+B", "mail A", "+A"]


@pytest.mark.parametrize(
    "declared",
    [
        Effect(undo=release),
        *(pytest.param(e, marks=pytest.mark.rare) for e in ("irreversible", "read_only")),
    ],
    ids=["undo", "irreversible", "read-only"],
)
async def test_a_node_that_paused_is_reused_with_its_answers(fleet, book, declared):
    async def choose(state):
        cities = [interrupt("Where?"), interrupt("Where?")]
        await mail(cities[0])
        return {"answer": cities}

    run = await start(fleet, chain(choose, stay), {"choose": declared}, wait=True)
    await answer(run, "Where?", "Oslo")
    await shown(run, lambda now: now.questions and len(now.steps) > 1)
    await run.answer("Bern")
    new = await resumed(run)
    assert await result(new) == ["Oslo", "Bern"] and book.log == ["mail Oslo", "+Rome"]
    assert await replay_problem(fleet, new) is None


@pytest.mark.parametrize("keep", [False, pytest.param(True, marks=pytest.mark.rare)])
async def test_a_result_from_after_a_pause_needs_the_work_from_before_it(fleet, book, keep):
    async def trip(state):
        return {"answer": [await hotel("Oslo"), interrupt("Where next?")]}

    run = await start(fleet, chain(trip), {"trip": "read_only"}, wait=True)
    await answer(run, "Where next?", "Bern")
    assert await result(await resumed(run, keep=keep)) == ["room in Oslo", "Bern"]
    assert book.log == (["+Oslo"] if keep else ["+Oslo", "-Oslo", "+Oslo"])


@pytest.mark.rare
async def test_a_call_that_was_made_again_is_reused(fleet, book, model):
    model.turns = [Turn(calls=[("hotel", {"city": "flaky"})]), Turn("Done.")]
    run = await start(fleet, create_agent(chat(), [hotel]), wait=True)
    assert await result(await resumed(run)) == "Done."
    assert book.log == ["+flaky", "-flaky", "+flaky"] and len(model.entries("send")) == 2


@pytest.mark.rare
async def test_middleware_and_its_approvals_are_reused(fleet, book, model):
    model.turns = HOTELS
    middleware = [HumanInTheLoopMiddleware({"hotel": True}), ToolRetryMiddleware()]
    run = await start(fleet, create_agent(chat(), [hotel], middleware=middleware), wait=True)
    await answer(run, "Oslo", "yes")
    await answer(run, "Bern", "yes")
    new = await resumed(run)
    assert await result(new) == "Done." and len(model.entries("send")) == 3
    await new.undo()
    assert book.log == ["+Oslo", "+Bern", "-Bern", "-Oslo"]


@pytest.mark.rare
async def test_a_sub_agent_in_a_tool_is_reused(fleet, book, model):
    clerk = create_agent(chat("gpt-4o-mini"), [hotel])

    @effect(read_only=True)
    async def ask_clerk() -> str:
        """Ask the clerk."""
        return (await clerk.ainvoke({"messages": ["go"]}))["messages"][-1].text

    model.turns = [Turn(calls=[("ask_clerk", {})]), Turn("Done.")]
    model.turns_of["gpt-4o-mini"] = HOTELS
    new = await resumed(await start(fleet, create_agent(chat(), [ask_clerk]), wait=True))
    assert await result(new) == "Done." and len(model.entries("send")) == 5
    await new.undo()
    assert book.log == ["+Oslo", "+Bern", "-Bern", "-Oslo"]


@pytest.mark.parametrize(
    ("name", "prompt", "requests"),
    [
        ("gpt-4o", "Be kind.", 2),
        pytest.param("gpt-5", "Be brief.", 2, marks=pytest.mark.rare),
        pytest.param("gpt-4o", "Be brief.", 1, marks=pytest.mark.rare),
    ],
)
async def test_a_turn_is_asked_again_if_its_prompt_or_model_has_changed(
    fleet, model, name, prompt, requests
):
    def plugin(name, prompt):
        return SagaPlugin({"graph": create_agent(chat(name), [hotel], system_prompt=prompt)})

    model.turns = [Turn("Done.")]
    async with fleet.serving(plan, plugin("gpt-4o", "Be brief.")):
        run = await fleet.start(plan, {"wait": True})
        await asked(run, "Done?")
        await run.cancel()
        await run.outcome()
    await fleet.serve(plan, plugin(name, prompt))
    assert await result(await run.resume()) == "Done." and len(model.entries("send")) == requests


@pytest.mark.parametrize(
    "changed",
    [
        {"context": {"id": 2}},
        pytest.param({"config": {"configurable": {"timestamp": 2}}}, marks=pytest.mark.rare),
    ],
)
async def test_a_node_runs_again_in_other_surroundings(fleet, book, changed):
    run = await start(fleet, chain(stay), wait=True, context={"id": 1})
    await result(await resumed(run, {"wait": True, "context": {"id": 1}, **changed}))
    assert book.log == ["+Rome", "-Rome", "+Rome"]
