"""On every route to a tool: a small call is not asked about, an edit runs, and a no is told."""

import json
import re
from importlib import import_module

import pytest

from countermand import Effect, UsageError
from countermand.addons.resume.rules import fingerprint
from countermand.frameworks.langgraph import mcp_tools
from countermand.frameworks.tools import Effects
from countermand.model.entry import entry_of
from countermand.ops.replay import ReplayCheck
from countermand.step.approvals import Request
from countermand.step.parameters import Parameters
from countermand.testing import Turn
from tests.agents.mcp.servers import SHOP
from tests.frameworks import graphs
from tests.frameworks.desk import tools
from tests.frameworks.graphs import asked, cancel_at

pytestmark = pytest.mark.heavy

FRAMEWORKS = ("pydantic_ai", "openai_agents", "langgraph")
DONE = Turn("Done.")
EDIT_AND_UNDO = re.compile(r"changed the arguments of [^.]*60}\. This call was undone")
CASES = [
    *((each, "loop", "refund") for each in FRAMEWORKS),
    *(
        pytest.param(*case, marks=pytest.mark.rare)
        for case in [
            *((each, "loop", tool) for each in FRAMEWORKS for tool in ("credit", "here")),
            *((each, "step", tool) for each in FRAMEWORKS for tool in ("refund", "refund_sync")),
            *((each, "clerk", tool) for each in FRAMEWORKS for tool in ("refund_sync", "credit")),
            *(("langgraph", "middleware", tool) for tool in ("refund", "credit")),
        ]
    ),
]


def desk(framework):
    return import_module(f"tests.frameworks.desk.with_{framework}")


def heard(model):
    return json.dumps([entry.detail for entry in model.entries("send")]).replace("\\", "")


async def edit_one_and_decline_one(run):
    await asked(run, "80")
    with pytest.raises(UsageError, match="amount"):
        await run.answer({"amount": "lots"})
    await run.answer({"amount": 60})
    await asked(run, "90")
    await run.answer({"answer": "no", "note": "ask me tomorrow"})
    return await cancel_at(run)


def refunds(tool, *amounts):
    return [*(Turn(calls=[(tool, {"order": "A", "amount": each})]) for each in amounts), DONE]


@pytest.mark.parametrize(("framework", "route", "tool"), CASES)
async def test_the_model_hears_of_an_edit_and_of_a_no(fleet, model, book, framework, route, tool):
    model.turns = refunds(tool, 10, 80, 90)
    if route == "clerk":
        model.turns_of["gpt-4o-mini"] = model.turns
        model.turns = [Turn(calls=[("ask_clerk", {})]), DONE]
    await fleet.serve(module := desk(framework))
    run = await fleet.start(module.serve, "loop" if route == "clerk" else route)
    outcome = await edit_one_and_decline_one(run)
    assert outcome.clean and book.log == ["+A 10", "+A 60", "-A 60", "-A 10"]
    assert 'ran with {"order": "A", "amount": 60}' in heard(model)
    assert "did not run. Their note: ask me tomorrow" in heard(model)
    if route in ("loop", "middleware"):
        assert EDIT_AND_UNDO.search(str(await run.conversation()))
    history, config = await (await fleet.handle(run)).fetch_history(), (await fleet.client()).config
    assert (await ReplayCheck([module], config, "default").check(history)).problem is None


@pytest.mark.rare
@pytest.mark.parametrize("framework", FRAMEWORKS[:2])
async def test_a_frameworks_own_approval_takes_an_edit_and_a_note(fleet, model, book, framework):
    model.turns = refunds("gated", 80, 90)
    await fleet.serve(module := desk(framework))
    outcome = await edit_one_and_decline_one(run := await fleet.start(module.serve, "loop"))
    assert EDIT_AND_UNDO.search(str(await run.conversation()))
    assert outcome.clean and book.log == ["+A 60", "-A 60"]
    assert '"amount": 60}.' in heard(model) and "ask me tomorrow" in heard(model)


@pytest.mark.rare
@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_an_mcp_server_gets_only_what_was_allowed(fleet, model, tmp_path, framework):
    fleet.config["agents"]["shop"] = {"mcp": [*SHOP, str(tmp_path / "log")]}
    model.turns = refunds("echo", 10, 80, 90)
    await fleet.serve(module := desk(framework))
    await edit_one_and_decline_one(await fleet.start(module.serve, "loop"))
    given = [json.loads(line)[1] for line in (tmp_path / "log").open() if "given" in line]
    assert [each["amount"] for each in given] == [10, 60]
    assert '"amount": 60}.' in heard(model) and "ask me tomorrow" in heard(model)


@pytest.mark.rare
@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_a_resumed_loop_keeps_the_edit(fleet, model, book, framework):
    model.turns = refunds("refund", 80, 90)
    await fleet.serve(module := desk(framework))
    await asked(run := await fleet.start(module.serve, "loop"), "80")
    await run.answer({"amount": 60})
    await asked(run, "90")
    await run.cancel(keep=True)
    await run.outcome()
    await asked(new := await run.resume(), "90")
    assert (await cancel_at(new, "90")).clean and book.log == ["+A 60", "-A 60"]


@pytest.mark.rare
@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_an_omitted_argument_reaches_only_the_tool(fleet, model, book, framework):
    paying = Turn(calls=[("to_card", {"order": "A", "amount": 80, "card": "four-ones"})])
    model.turns = [paying, DONE]
    await fleet.serve(module := desk(framework))
    await asked(run := await fleet.start(module.serve, "loop"), "80")
    await run.answer({"amount": 60})
    assert (await cancel_at(run)).clean and book.log == ["+A 60 four-ones", "-A 60"]
    events = [each async for each in run.events() if each.type in ("call", "result", "question")]
    assert len(events) > 2 and "four-ones" not in repr(events)
    history, config = await (await fleet.handle(run)).fetch_history(), (await fleet.client()).config
    assert (await ReplayCheck([module], config, "default").check(history)).problem is None


def test_a_resume_tells_apart_approvals_that_differ_in_what_is_omitted():
    def mark(card):
        parameters = Parameters(tools.to_card, ["card"])
        fields = Request("to_card", Effect(), {"card": card}, parameters).question()
        entry = entry_of({"key": "k", "name": "approval", "kind": "question", **fields})
        return fingerprint(entry, None)

    assert mark("1") == mark("1") != mark("2")


@pytest.mark.rare
async def test_a_node_that_is_declined_is_skipped(fleet, book):
    async def post(state):
        return {"answer": await graphs.mail(state["city"])}

    gate = Effect(irreversible=True, approve=lambda city: city == "Rome", on_decline="continue")
    run = await graphs.start(fleet, graphs.chain(post), {"post": gate})
    await asked(run, "Run post")
    with pytest.raises(UsageError, match="no arguments"):
        await run.answer({"city": "Oslo"})
    await run.answer("no")
    assert (await run.outcome()).state == "completed" and not book.log


def test_a_condition_by_name_never_weakens_the_functions_own():
    effect = Effects({"refund": Effect(approve=lambda order: order == "B")}).of(
        "refund", tools.refund
    )
    calls = [{"order": order, "amount": n} for order, n in [("A", 1), ("A", 99), ("B", 1)]]
    assert [Request("refund", effect, each).is_needed() for each in calls] == [False, True, True]


def test_a_condition_for_an_mcp_tool_is_checked_against_its_schema():
    with pytest.raises(UsageError, match=r"the effect of echo: .*takes 'total'"):
        mcp_tools("shop", tools.SHOP, approve={"echo": lambda amount, total: True})
