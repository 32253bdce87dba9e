"""Where a graph pauses, its run asks a person, and nothing before the pause is done twice."""

import asyncio
import base64
import re

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from countermand import Effect, effect
from countermand.frameworks.langgraph import SagaPlugin, delegate_tool
from countermand.testing import Turn
from tests.frameworks.graphs import (
    answer,
    asked,
    cancel_at,
    chain,
    chat,
    heard,
    hotel,
    left,
    letter,
    loop,
    mail,
    plan,
    release,
    replay_problem,
    reserve,
    start,
)
from tests.support.fleet import shown

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("model", "book")]
UNDO = {"reserve": Effect(undo=release)}
THREAD = {"configurable": {"thread_id": "1"}}


async def before(state):
    await mail("before")


def review(state):
    return {"answer": [interrupt(f"Go to {state['city']}?"), interrupt({"nights": "how many"})]}


async def test_an_interrupt_is_a_question_that_outlives_its_worker(fleet, book):
    async def beside(state):
        await mail("beside")

    graph = chain(before, review).add_node(beside).add_edge("before", "beside")
    plugin = SagaPlugin({"graph": graph.compile(checkpointer=InMemorySaver())})
    async with fleet.serving(plan, plugin, max_cached_workflows=0):
        run = await fleet.start(plan, {"config": THREAD})
        await answer(run, "Go to Rome?", "gladly")
        await asked(run, '{"nights": "how many"}')
    await fleet.serve(plan, plugin)
    await run.answer(3)
    outcome = await run.outcome()
    assert (outcome.result, outcome.clean) == (["gladly", 3], True)
    assert book.log == ["mail before", "mail beside"]


async def test_an_effect_before_the_pause_in_the_same_node_is_done_once(fleet, book):
    async def trip(state):
        room, _ = await hotel("Oslo"), await letter("ann")
        await hotel(interrupt("Where next?"))
        return {"answer": room}

    run = await start(fleet, chain(trip), wait=True)
    await answer(run, "Where next?", "Bern")
    await cancel_at(run)
    assert book.log == ["+Oslo", "mail ann", "+Bern", "-Bern", "-Oslo"]


@pytest.mark.parametrize(
    ("declared", "log"),
    [
        (None, ["+Rome"]),
        (Effect(undo=release), ["+Rome", "-Rome", "+Rome"]),
    ],
)
async def test_a_node_that_has_acted_runs_again_only_after_its_undo(fleet, book, declared, log):
    async def hasty(state):
        await reserve("Rome")
        interrupt("Sure?")

    run = await start(fleet, chain(hasty), declared and {"hasty": declared})
    if declared:
        await answer(run, "Sure?", "yes")
    outcome = await run.outcome()
    assert book.log == log and outcome.clean == bool(declared)
    assert declared or "call interrupt() first" in outcome.error


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_a_cancel_while_a_tool_asks_first_leaves_nothing(fleet, model, book, is_wrapped):
    @effect(irreversible=True)
    async def send(to: str) -> str:
        """Send a letter."""
        return await mail(interrupt(f"Really to {to}?"))

    model.turns = [Turn(calls=[("send", {"to": to})]) for to in ("ann", "bob")]
    middleware = [HumanInTheLoopMiddleware({})] * is_wrapped
    run = await start(fleet, create_agent(chat(), [send], middleware=middleware))
    await answer(run, "ann", "Ann")
    outcome = await cancel_at(run, "bob")
    assert outcome.clean and book.log == ["mail Ann"]
    assert list(left(outcome).values()).count("irreversible") == 1


async def test_an_answer_that_does_not_fit_is_asked_for_again(fleet):
    def count(state):
        return {"answer": interrupt("How many?", response_schema=int)}

    run = await start(fleet, chain(count))
    await answer(run, "How many?", "several")
    await answer(run, "valid integer", "3")
    assert (await run.outcome()).result == 3


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_a_person_approves_edits_or_rejects_each_gated_call(fleet, model, book, mode):
    gate = HumanInTheLoopMiddleware({"reserve": True}, interrupt_mode=mode)
    calls = [("reserve", {"city": city}) for city in ("Rome", "Oslo", "Bern")]
    model.turns = [Turn(calls=[*calls, ("hotel", {"city": "Free"})]), Turn("Done.")]
    agent = create_agent(chat(), [reserve, hotel], middleware=[gate], checkpointer=InMemorySaver())
    run = await start(fleet, agent, UNDO, config=THREAD, wait=True)
    edit = {"type": "edit", "edited_action": {"name": "reserve", "args": {"city": "Graz"}}}
    answers = {"Rome": "yes", "Oslo": "no", "Bern": edit}
    await asked(run)
    assert book.standing <= {"Free"}
    await run.answer("perhaps")
    while answers:
        text = await asked(run, "reserve")
        await run.answer(answers.pop(next(city for city in answers if city in text)))
    assert (await cancel_at(run)).clean and "rejected" in heard(model)
    assert sorted(book.log) == [f"{sign}{c}" for sign in "+-" for c in ("Free", "Graz", "Rome")]
    assert await replay_problem(fleet, run) is None


async def test_a_gate_holds_for_a_tool_that_runs_in_the_workflow(fleet, model, agent):
    gate = HumanInTheLoopMiddleware({"agent": True}, interrupt_mode="per_call")
    model.turns = [Turn(calls=[("agent", {"message": "fly"})]), Turn("Done.")]
    run = await start(fleet, create_agent(chat(), [delegate_tool("agent")], middleware=[gate]))
    await asked(run, "fly")
    assert not agent.entries("send")
    await run.answer("yes")
    assert (await run.outcome()).result == "Done." and len(agent.entries("send")) == 1
    assert await replay_problem(fleet, run) is None


async def test_a_static_interrupt_is_an_approval(fleet, model, book):
    model.turns = [Turn(calls=[("hotel", {"city": city})]) for city in ("Rome", "Oslo")]
    agent = create_agent(chat(), [hotel], interrupt_before=["tools"])
    run = await start(fleet, agent, interrupt_after=["tools"])
    await asked(run, 'Run hotel with {"city": "Rome"}?')
    assert not book.begun
    await run.answer("yes")
    await answer(run, "Go on after tools?", "yes")
    await answer(run, "Oslo", "no")
    outcome = await run.outcome()
    assert (outcome.reason.code, outcome.clean, book.log) == ("declined", True, ["+Rome", "-Rome"])


@pytest.mark.parametrize("gate", ["middleware", "static"])
async def test_an_agent_inside_a_tool_goes_on_from_where_it_paused(fleet, model, book, gate):
    gates = {"middleware": [HumanInTheLoopMiddleware({"letter": True})]}
    gates = gates if gate == "middleware" else {"interrupt_after": ["tools"]}
    inner = create_agent(chat("inner"), [reserve, letter], **gates)

    async def helper(wish: str) -> str:
        """Ask the helper."""
        return (await inner.ainvoke({"messages": [wish]}))["messages"][-1].text

    model.turns = [Turn(calls=[("helper", {"wish": "a room"})]), Turn("Done.")]
    calls = ("reserve", {"city": "Oslo"}), ("letter", {"to": "ann"})
    model.turns_of["inner"] = [*(Turn(calls=[call]) for call in calls), Turn("Helped.")]
    agent = create_agent(chat(), [helper], middleware=[HumanInTheLoopMiddleware({})])
    run = await start(fleet, agent, UNDO)
    await asked(run)
    assert book.log == ["+Oslo"]
    await run.answer("yes")
    if gate == "static":
        await book.reached("mail ann")
        await answer(run, "", "yes")
    outcome = await run.outcome()
    assert (outcome.result, book.log) == ("Done.", ["+Oslo", "mail ann"])
    assert len(model.entries("send")) == 5 and "Helped." in heard(model)


async def test_an_entrypoint_is_one_step_whose_tasks_are_not_repeated(fleet, book):
    @task
    async def notify(to):
        return await mail(to)

    @entrypoint(checkpointer=InMemorySaver())
    async def flow(state):
        sent = await notify("ann")
        return {**state, "answer": [sent, await hotel(interrupt("Where?"))]}

    run = await start(fleet, flow, config=THREAD)
    await answer(run, "Where?", "Oslo")
    assert (await run.outcome()).result == ["sent", "room in Oslo"]
    assert book.log == ["mail ann", "+Oslo"]


async def test_a_call_that_is_under_way_at_the_pause_is_not_made_again(fleet, book):
    async def confirm():
        return await hotel(interrupt("Where else?"))

    async def both(state):
        await asyncio.gather(hotel("Oslo"), confirm())

    run = await start(fleet, chain(both), {"both": "read_only"})
    await answer(run, "Where else?", "Bern")
    assert (await run.outcome()).clean and book.log == ["+Oslo", "+Bern"]


async def test_an_approval_under_middleware_is_asked_once_and_holds_no_step(fleet, model, book):
    model.turns = [Turn(calls=[("hotel", {"city": "Rome"})]), Turn("Done.")]
    agent = create_agent(chat(), [hotel], middleware=[HumanInTheLoopMiddleware({})])
    run = await start(fleet, agent, {"hotel": Effect(approve=True)}, wait=True)
    await asked(run, "Run hotel")
    assert "tools" not in left(await run.show())
    await run.answer("yes")
    assert (await cancel_at(run)).clean and book.log == ["+Rome", "-Rome"]


async def test_a_node_in_the_workflow_may_pause_before_it_acts(fleet, book):
    async def here(state):
        return {"answer": await hotel(interrupt("Where?"))}

    run = await start(fleet, chain(here), {"here": Effect(in_workflow=True)})
    await answer(run, "Where?", "Oslo")
    outcome = await run.outcome()
    assert (outcome.result, left(outcome)) == ("room in Oslo", {"hotel": "kept"})


async def test_a_pause_puts_nothing_in_history_that_the_worker_gave_the_graph(fleet):
    graph = chain(review).compile().with_config(configurable={"login": "hunter2"})
    run = await start(fleet, graph, {"*": "read_only"})
    await cancel_at(run, "Rome")
    history = await (await fleet.handle(run)).fetch_history()
    whole = b"".join(event.SerializeToString() for event in history.events)
    packed = b"".join(map(base64.b64decode, re.findall(rb"msgpack:([\w+/=]+)", whole)))
    assert b"Go to Rome?" in packed and b"hunter2" not in whole + packed


@pytest.mark.parametrize("is_retried", [False, True])
async def test_a_tool_that_fails_after_its_pause_does_not_book_twice(
    fleet, model, book, is_retried
):
    @effect(read_only=True)
    async def trip() -> str:
        """Plan a trip."""
        await hotel("Oslo")
        interrupt("Sure?")
        raise ValueError("the reply was lost")

    model.turns = [Turn(calls=[("trip", {})]), Turn("Sorry.")]
    retries = [ToolRetryMiddleware(max_retries=1, initial_delay=0)]
    graph = loop(ToolNode([trip], handle_tool_errors=True))
    run = await start(
        fleet, create_agent(chat(), [trip], middleware=retries) if is_retried else graph
    )
    while not (now := await shown(run, lambda o: o.questions or o.error or o.result)).reason:
        assert now.result is None and book.log == ["+Oslo"]
        await run.answer("yes")
    assert (await run.outcome()).clean and book.log == ["+Oslo", "-Oslo"]
    assert len(model.entries("send")) == 1
