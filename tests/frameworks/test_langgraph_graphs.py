"""A graph runs in a delegation as it does outside, however it is put together, or is refused."""

from dataclasses import dataclass
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import NodeError
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, RetryPolicy, Send, interrupt

from countermand import Effect, Saga, delegation, effect
from countermand.frameworks.langgraph import SagaPlugin, invoke
from countermand.testing import Turn
from tests.frameworks.graphs import (
    State,
    answer,
    cancel_at,
    chain,
    finish,
    hotel,
    left,
    loop,
    mail,
    release,
    replay_problem,
    reserve,
    start,
)

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("model", "book")]


@dataclass
class Caller:
    name: str


async def stay(state):
    await reserve(state["city"])


async def test_the_nodes_of_subgraphs_are_steps_at_any_depth(fleet, book):
    def fan_out(state):
        return Command(graph=Command.PARENT, goto=[Send("stay", {"city": c}) for c in "AB"])

    def ask(state):
        return {"answer": interrupt("Which?")}

    middle = chain(("inner", chain(ask, fan_out).compile())).add_node(stay)
    graph = chain(("middle", middle.compile()))
    run = await start(fleet, graph, {"stay": Effect(undo=release), "*": "read_only"}, wait=True)
    await answer(run, "Which?", "both")
    outcome = await cancel_at(run)
    assert outcome.clean and sorted(book.log) == ["+A", "+B", "-A", "-B"]
    assert await replay_problem(fleet, run) is None


async def test_tools_hand_off_to_the_parent_graph_together(fleet, model, book):
    def hand_off(city: str):
        """Hand a city on."""
        return Command(graph=Command.PARENT, goto=[Send("stay", {"city": city})])

    model.turns = [Turn(calls=[("hand_off", {"city": city}) for city in "AB"])]
    graph = chain(("agent", loop(ToolNode([hand_off])).compile())).add_node(stay)
    assert (await finish(fleet, graph)).error is None and book.standing == {"A", "B"}


async def test_a_graph_that_a_node_calls_may_command_its_parent(fleet, book):
    def leave(state):
        return Command(graph=Command.PARENT, goto="stay", update={"city": "Oslo"})

    inner = chain(leave).compile()
    graph = chain(("call", lambda state: inner.invoke(state))).add_node(stay)
    assert (await finish(fleet, graph)).error is None and book.log == ["+Oslo"]


async def test_a_node_inside_a_step_does_not_act_without_its_undo(fleet, book):
    inner = chain(stay).compile()

    async def call(state):
        await inner.ainvoke(state)

    effects = {"stay": Effect(undo=release), "*": "read_only"}
    outcome = await finish(fleet, chain(call, ("inner", inner)), effects)
    assert "put @effect on its function" in outcome.error and not book.begun


async def test_an_edge_that_could_act_is_a_step(fleet, book):
    def check(state):
        book.log.append("checked")
        return "last"

    graph = chain(("first", lambda state: {})).add_node("last", lambda state: {})
    graph.add_conditional_edges("first", check)
    graph.add_conditional_edges("last", lambda state: END if len(state["city"]) else "first")
    run = await start(fleet, graph, {"first": "read_only", "last": "read_only"}, wait=True)
    assert left(await cancel_at(run)) == {"first": "none", "check": "unknown", "last": "none"}
    assert await replay_problem(fleet, run) is None and book.log == ["checked"]


async def test_a_node_has_its_config_context_and_store(fleet):
    def look(state, config: RunnableConfig, runtime: Runtime[Caller]):
        kept, given = runtime.store.get(("notes",), "a").value, config["configurable"]
        return {"answer": [given["user"], len(given["token"]), runtime.context.name, kept]}

    (store := InMemoryStore()).put(("notes",), "a", {"likes": "tea"})
    graph = StateGraph(State, Caller).add_node(look).add_edge(START, "look").compile(store=store)
    graph = graph.with_config(configurable={"token": "hunter2"})
    outcome = await finish(
        fleet, graph, config={"configurable": {"user": 7}}, context={"name": "Ann"}
    )
    assert outcome.result == [7, 7, "Ann", {"likes": "tea"}]


async def test_a_replay_gives_messages_the_ids_that_steps_have_named(fleet):
    def greet(state):
        return {"messages": ("assistant", "hello")}

    def trim(state):
        removed = [RemoveMessage(id=each.id) for each in state["messages"]]
        return {"messages": removed, "answer": len(removed)}

    run = await start(fleet, chain(greet, trim, ("last", lambda state: {})))
    assert (await run.outcome()).result == 2 and await replay_problem(fleet, run) is None


async def test_a_node_runs_each_time_even_with_the_same_input(fleet, book):
    class Nothing(TypedDict):
        city: str

    async def poll(state: Nothing):
        await mail("poll")
        return Command(goto=END if len(book.log) == 2 else "poll")

    assert (await finish(fleet, chain(poll))).error is None and len(book.log) == 2


@pytest.mark.parametrize(
    ("declared", "log"),
    [
        ("read_only", ["+flaky", "+flaky"]),
        (Effect(undo=release), ["+flaky", "-Rome", "+flaky"]),
        (Effect(), []),
    ],
)
async def test_a_nodes_retry_policy_holds_only_if_it_may_run_twice(fleet, book, declared, log):
    async def flaky(state):
        await reserve("flaky")

    graph = chain(flaky, retry_policy=RetryPolicy(initial_interval=0.01))
    outcome = await finish(fleet, graph, {"flaky": declared})
    assert book.log == log and (outcome.error is None if log else "retry_policy" in outcome.error)


async def test_a_node_that_times_out_is_undone_before_its_handler_runs(fleet, book):
    def handle(state, error: NodeError):
        return {"answer": [error.node, error.error.type, *book.log]}

    book.hold("+Rome")
    once = RetryPolicy(max_attempts=1)
    graph = chain(stay, timeout=0.2, error_handler=handle, retry_policy=once)
    outcome = await finish(fleet, graph, {"stay": Effect(undo=release)})
    assert outcome.result == ["stay", "NodeTimeoutError", "-Rome"]


@pytest.mark.parametrize(
    "options", [{"checkpointer": BaseCheckpointSaver()}, {"cache": InMemoryCache()}]
)
async def test_what_a_replay_could_not_rely_on_is_refused(fleet, book, options):
    outcome = await finish(fleet, chain(stay).compile(**options))
    assert "compile" in outcome.error and not book.begun


# With no plugin.


@effect(undo=release)
async def sleep_in(state):
    await reserve(state["city"])
    return {"messages": [("assistant", "booked")]}


at_the_top = chain(sleep_in).compile(checkpointer=InMemorySaver())


def agent_for(city):
    async def home() -> str:
        """Book a hotel at home."""
        return await hotel(city)

    return create_agent("openai:gpt-4o", [effect(read_only=True)(home), hotel])


@delegation
async def unlisted(saga: Saga, how: str) -> int:
    input, thread = {"messages": ["go"], "city": "Oslo"}, {"configurable": {"thread_id": "1"}}
    if how == "factory":
        await invoke(agent_for, input, build={"city": "Oslo"})
    elif how == "own":
        await at_the_top.ainvoke(input, thread)
    elif how == "thread":
        await invoke(at_the_top, input, thread)
        await at_the_top.with_config(thread).ainvoke(input)
        return len((await at_the_top.aget_state(thread)).values["messages"])
    elif how == "blocking":
        at_the_top.invoke(input, thread)
    else:
        await agent_for("Oslo").ainvoke(input)
    return await saga.ask("Done?")


@pytest.mark.parametrize("how", ["factory", "own"])
async def test_a_graph_needs_no_plugin_and_may_be_built_for_each_request(fleet, model, book, how):
    model.turns = [Turn(calls=[("home", {})]), Turn("Done.")]
    run = await fleet.start(unlisted, how)
    assert (await cancel_at(run)).clean and book.log == ["+Oslo", "-Oslo"]
    fleet.sources = [unlisted]
    assert await replay_problem(fleet, run) is None


async def test_a_thread_lasts_for_the_run(fleet):
    for _ in range(2):
        assert (await (await fleet.start(unlisted, "thread")).outcome()).result == 4


@pytest.mark.parametrize(("how", "words"), [("inline", "build={"), ("blocking", "ainvoke")])
async def test_no_node_runs_in_workflow_code_by_mistake(fleet, model, book, how, words):
    outcome = await (await fleet.start(unlisted, how)).outcome()
    assert words in outcome.error and not model.entries("send") and not book.begun


LEFT_EARLY = chain(("first", stay), ("second", stay)).compile()


@delegation
async def leave_early(saga: Saga, waits: bool) -> list[str]:
    async for update in LEFT_EARLY.astream({"city": "Rome"}, stream_mode="updates"):
        names = list(update)
        break
    if waits:
        await saga.ask("Done?")
    return names


@pytest.mark.parametrize("waits", [False, True])
async def test_a_break_out_of_a_graphs_stream_ends_the_graph_quietly(
    fleet, book, monkeypatch, waits
):
    ignored = []
    monkeypatch.setattr("sys.unraisablehook", lambda each: ignored.append(str(each.exc_value)))
    fleet.sources = leave_early, SagaPlugin({"graph": LEFT_EARLY}, effects={"*": "read_only"})
    await fleet.serve(*fleet.sources)
    run = await fleet.start(leave_early, waits)
    if waits:
        await answer(run, "Done?", "yes")
    assert (await run.outcome()).result == ["first"] and book.log == ["+Rome"]
    assert "async generator ignored GeneratorExit" not in ignored
    assert await replay_problem(fleet, run) is None
