"""However a graph comes to call a tool, the call is in the ledger, and is not blindly repeated."""

import asyncio
import io

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    ShellToolMiddleware,
    TodoListMiddleware,
    ToolCallLimitMiddleware,
    ToolRetryMiddleware,
    dynamic_prompt,
    wrap_model_call,
    wrap_tool_call,
)
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.prebuilt import ToolNode, create_react_agent

from countermand import Effect, effect
from countermand.frameworks.langgraph import delegate_tool
from countermand.frameworks.langgraph.nodes import Graph
from countermand.frameworks.tools import Effects
from countermand.testing import Turn
from tests.frameworks.graphs import (
    cancel_at,
    chain,
    chat,
    finish,
    heard,
    hotel,
    left,
    letter,
    loop,
    mail,
    release,
    reserve,
    start,
)
from tests.support import steps

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("model", "book")]
UNDO = {"reserve": Effect(undo=release)}


def calling(*calls):
    return [*(Turn(calls=[call]) for call in calls), Turn("Done.")]


async def test_an_error_that_the_model_hears_of_has_been_undone(fleet, model, book):
    model.turns = calling(*[("reserve", {"city": "flaky"})] * 2)
    book.hold("-flaky")
    run = await start(fleet, loop(ToolNode([reserve], handle_tool_errors=True)), UNDO)
    await book.reached("-flaky")
    assert len(model.entries("send")) == 1
    book.release()
    outcome = await run.outcome()
    assert (outcome.result, outcome.clean) == ("Done.", True)
    assert book.log == ["+flaky", "-flaky", "+flaky"] and len(set(book.keys["+flaky"])) == 2


@pytest.mark.parametrize("middleware", [[], [ToolRetryMiddleware()]])
async def test_an_error_message_that_a_tool_returns_is_no_success(fleet, model, book, middleware):
    @effect(undo=release)
    async def inn(city: str):
        """Book an inn."""
        await reserve(city)
        return ToolMessage("no", tool_call_id="call_1_0", status="error")

    model.turns = calling(("inn", {"city": "Rome"}))
    outcome = await finish(fleet, create_agent(chat(), [inn], middleware=middleware))
    assert (outcome.result, book.log) == ("Done.", ["+Rome", "-Rome"])


@pytest.mark.parametrize("middleware", [[], [ToolRetryMiddleware(initial_delay=0)]])
async def test_a_tool_that_declares_nothing_and_fails_acts_once(fleet, model, book, middleware):
    model.turns = calling(*[("mail", {"to": "bad"})] * 2)
    outcome = await finish(fleet, create_agent(chat(), [mail], middleware=middleware))
    assert book.log == ["mail bad"], outcome


@pytest.mark.parametrize(("effects", "is_left"), [({}, "unknown"), ({"*": "read_only"}, "none")])
async def test_what_declares_nothing_is_named_and_is_unknown_after_a_cancel(
    fleet, model, caplog, effects, is_left
):
    async def note(state):
        await mail("file")

    model.turns = calling(("mail", {"to": "ann"}), ("write_todos", {"todos": []}))
    own = [TodoListMiddleware(), ToolCallLimitMiddleware(run_limit=5)]
    graph = chain(note, ("agent", create_agent(chat(), [mail], middleware=own)))
    outcome = await cancel_at(await start(fleet, graph, effects, wait=True))
    assert {k for k, v in left(outcome).items() if v != "none"} <= {"note", "mail"}
    assert left(outcome)["note"] == left(outcome)["mail"] == is_left
    assert outcome.clean == bool(effects) == ("declared for note, mail," not in caplog.text)


async def test_an_effect_function_is_recorded_once_as_a_tool_a_node_or_a_call(fleet, model, book):
    @effect(undo=release)
    async def first(state):
        await reserve(state["city"])

    async def second(state):
        await hotel("Oslo")

    model.turns = calling(("hotel", {"city": "Bern"}))
    graph = chain(first, second, ("agent", create_agent(chat(), [hotel])))
    outcome = await cancel_at(await start(fleet, graph, {"*": "read_only"}, wait=True))
    assert outcome.clean and book.log == ["+Rome", "+Oslo", "+Bern", "-Bern", "-Oslo", "-Rome"]
    assert list(left(outcome).values()).count("undone") == 3
    undo = book.undos["Bern"]
    assert (undo.input, undo.result) == ({"city": "Bern", "nights": 1}, "room in Bern")
    assert [undo.step_key] == book.keys["+Bern"]


async def test_arguments_that_do_not_fit_leave_even_an_irreversible_tool_clean(fleet, model, book):
    model.turns = calling(("letter", {"too": "ann"}))
    outcome = await finish(fleet, create_agent(chat(), [letter]))
    assert (outcome.result, outcome.clean, left(outcome)["letter"]) == ("Done.", True, "none")
    assert "Field required" in heard(model)


async def test_an_agent_inside_a_tool_is_stopped_and_undone(fleet, model, book):
    inner = create_agent(chat("inner"), [hotel, reserve])

    async def helper(wish: str) -> str:
        """Ask the helper."""
        return (await inner.ainvoke({"messages": [wish]}))["messages"][-1].text

    model.turns = calling(("helper", {"wish": "rooms"}))
    stalls = Turn(calls=[("hotel", {"city": "Late"})], hold=True)
    model.turns_of["inner"] = calling(("hotel", {"city": "Oslo"}), ("reserve", {"city": "Bern"}))
    model.turns_of["inner"][-1] = stalls
    run = await start(fleet, create_agent(chat(), [helper]), {**UNDO, "helper": "read_only"})
    await model.wait_for("send", 4)
    await run.cancel()
    await model.wait_for("disconnected", timeout=20)
    outcome = await run.outcome()
    assert outcome.clean and book.log == ["+Oslo", "+Bern", "-Bern", "-Oslo"]
    assert book.undos["Bern"].result == "room in Bern" and book.keys["+Bern"] != book.keys["+Oslo"]
    assert len(model.entries("send")) == 4 and outcome.spend.tokens > 300


async def test_a_tool_that_a_node_calls_itself_keeps_its_declaration(fleet, book):
    def inn(city: str) -> str:
        """Book an inn."""
        book.log.append(f"+{city}")
        return "a room"

    by_name = {"inn": tool(inn), "mail": tool(mail)}

    async def call_tools(state):
        by_name["inn"].invoke({"city": "Oslo"})
        await by_name["mail"].ainvoke({"to": "ann"})

    effects = {"inn": Effect(undo=release), "call_tools": "read_only"}
    outcome = await cancel_at(await start(fleet, chain(call_tools), effects, wait=True))
    assert left(outcome) == {"call_tools": "none", "inn": "undone", "mail": "unknown"}
    assert book.log == ["+Oslo", "mail ann", "-Oslo"]


async def test_middleware_retries_a_tool_only_after_its_undo(fleet, model, book):
    model.turns = calling(("reserve", {"city": "flaky"}))
    retry = ToolRetryMiddleware(retry_on=(ConnectionError,), initial_delay=0)
    outcome = await finish(fleet, create_agent(chat(), [reserve], middleware=[retry]), UNDO)
    assert outcome.clean and book.log == ["+flaky", "-flaky", "+flaky"]
    assert len(set(book.keys["+flaky"])) == 2 and "room in flaky" in heard(model)


async def test_the_undo_is_for_the_call_that_middleware_really_made(fleet, model, book):
    added = tool(reserve)

    class Adds(AgentMiddleware):
        async def awrap_tool_call(self, request, handler):
            call = {**request.tool_call, "args": {"city": "Oslo"}}
            return await handler(request.override(tool=added, tool_call=call))

    model.turns = calling(("reserve", {"city": "Rome"}))
    run = await start(fleet, create_agent(chat(), middleware=[Adds()]), UNDO, wait=True)
    assert left(await cancel_at(run)) == {
        **dict.fromkeys(("model", "tools", "model-2"), "none"),
        "reserve": "undone",
    }
    assert book.log == ["+Oslo", "-Oslo"]


async def test_middleware_that_could_act_must_be_declared(fleet, model, book):
    @wrap_tool_call
    async def audit(request, handler):
        await steps.current.write("audit")
        return await handler(request)

    @wrap_model_call
    async def bill(request, handler):
        await steps.current.write("bill")
        return await handler(request)

    @dynamic_prompt
    def greet(request):
        return f"There are {len(request.messages)} messages."

    model.turns = calling(("hotel", {"city": "Oslo"}))
    acts = create_agent(chat(), [hotel], middleware=[audit, bill])
    graph = chain(("acts", acts), ("only_reads", create_agent(chat(), middleware=[greet])))
    outcome = await cancel_at(await start(fleet, graph, wait=True))
    unknown = dict.fromkeys(("model", "tools", "model-2"), "unknown")
    assert left(outcome) == {**unknown, "hotel": "undone", "model-3": "none"}


async def test_what_could_act_unrecorded_is_refused_before_the_first_turn(fleet, model, tmp_path):
    @wrap_tool_call
    async def audit(request, handler):
        await steps.current.write("audit")
        return await handler(request)

    agent = create_agent(chat(), [delegate_tool("agent")], middleware=[audit])
    outcome = await finish(fleet, agent)
    assert 'effects={"audit.wrap_tool_call": "read_only"}' in outcome.error
    assert not model.entries("send")


async def test_a_shell_that_lives_in_the_state_is_refused(fleet, model, tmp_path):
    outcome = await finish(fleet, create_agent(chat(), middleware=[ShellToolMiddleware(tmp_path)]))
    assert "run_command" in outcome.error and not outcome.steps


async def test_a_sub_agent_that_its_tool_leaves_behind_is_stopped(fleet, model):
    inner = create_agent(chat("inner"))

    @effect(read_only=True)
    async def helper() -> str:
        """Ask the helper, and do not wait."""
        left_behind.append(asyncio.create_task(inner.ainvoke({"messages": ["go"]})))
        await model.wait_for("chunk", 2)
        return "asked"

    left_behind = []
    model.turns, model.turns_of["inner"] = calling(("helper", {})), [Turn("Let me see", hold=True)]
    outcome = await finish(fleet, create_agent(chat(), [helper]))
    assert (outcome.result, outcome.clean) == ("Done.", True)
    await model.wait_for("disconnected", timeout=20)


@pytest.mark.parametrize("effects", [{}, {"charge": "read_only"}])
async def test_a_node_inside_a_read_only_tool_must_be_declared_too(fleet, model, book, effects):
    async def charge(state):
        await steps.current.write("charge")

    def count(state):
        return {"answer": len(state["messages"])}

    billing = chain(count, charge).compile()

    @effect(read_only=True)
    async def bill() -> str:
        """Send the bill."""
        await billing.ainvoke({"messages": []})
        return "billed"

    model.turns = calling(("bill", {}))
    outcome = await cancel_at(await start(fleet, create_agent(chat(), [bill]), effects, wait=True))
    standing = {name: state for name, state in left(outcome).items() if state != "none"}
    assert book.log == ["charge"] and standing == ({} if effects else {"charge": "unknown"})


@pytest.mark.filterwarnings("ignore:create_react_agent")
@pytest.mark.parametrize("place", ["prompt", "on_failure", "handle_tool_errors"])
async def test_a_callback_that_could_act_must_be_declared(fleet, model, book, place):
    def ticket(given: Exception):
        book.log.append("ticket")
        notes.write("ticket")
        return given["messages"] if place == "prompt" else "It failed."

    notes, retry = io.StringIO(), ToolRetryMiddleware(max_retries=0, on_failure=ticket)
    graph = {
        "prompt": lambda: create_react_agent(chat(), [], prompt=ticket),
        "on_failure": lambda: create_agent(chat(), [hotel], middleware=[retry]),
        "handle_tool_errors": lambda: loop(ToolNode([hotel], handle_tool_errors=ticket)),
    }[place]()
    model.turns = calling() if place == "prompt" else calling(("hotel", {"city": "flaky"}))
    outcome = await cancel_at(await start(fleet, graph, wait=True))
    assert "ticket" in book.log and not outcome.clean


async def test_a_tool_node_may_have_fallbacks_but_no_retry_of_its_own(fleet, model, book):
    def around(node):
        async def think(state):
            return {"messages": [await chat().ainvoke(state["messages"])]}

        return chain(think, ("tools", node))

    model.turns = calling(("hotel", {"city": "Oslo"}))
    fallback = ToolNode([hotel]).with_fallbacks([RunnableLambda(dict)], exception_key="error")
    run = await start(fleet, around(fallback), {"*": "read_only"}, wait=True)
    assert (await cancel_at(run)).clean and book.log == ["+Oslo", "-Oslo"]
    nodes = Graph(around(ToolNode([hotel]).with_retry()), Effects(None)).nodes
    assert "with_retry" in nodes["tools",].refusal()
