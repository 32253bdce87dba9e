"""A stopped loop goes on in each real framework, judged by the model's log and the bank's."""

# ruff: noqa: F811
import json
from importlib import import_module

import pytest

from countermand import Saga, delegation
from countermand.testing import Behaviour, Turn
from tests.agents.mcp.servers import COMMAND, Served
from tests.frameworks.test_loops import BOOKINGS, fleet, planner  # noqa: F401
from tests.frameworks.test_tools import BOTH, PYDANTIC, call, shop, shops  # noqa: F401
from tests.support.fleet import effects, shown

pytestmark = pytest.mark.heavy

HELD = Turn("All booked.", hold=True)


@delegation(keep_on=["budget-exceeded"])
async def thrifty(saga: Saga, planner: str) -> str:
    return await import_module(planner).answer("go")


async def stopped(run, model, keep=()):
    """Cancel it in the last turn of the script, and begin the model's log anew."""
    last = f"turn {len(model.turns)}"
    now = await shown(run, lambda now: now.error or model.entries("chunk", last))
    assert now.error is None
    await run.cancel(keep=keep)
    outcome = await run.outcome()
    await model.wait_for("disconnected")
    assert outcome.clean, outcome
    model.before = model.entries("send")
    model.journal.entries.clear()
    model.release()
    return outcome


async def resumed(run, *input, **options):
    new = await run.resume(*input, **options)
    outcome = await new.outcome()
    assert (outcome.error, outcome.result, outcome.clean) == (None, "All booked.", True)
    return new, outcome


def asked(model):
    return [each.message for each in model.entries("send")]


def reused(outcome):
    return {each.name for each in (*outcome.steps, *outcome.children) if each.reused}


def undone(bank):
    return sorted(each["text"] for each in bank.letters.values() if each["to"] == "refunds")


async def test_kept_turns_tools_and_children_are_reused_and_undone_once(
    fleet, planner, model, bank, agent
):
    agent.behaviour = Behaviour(chunks=["seat 14C"])
    others = [("airline", {"message": "fly"}), ("excursion", {"input": {"amount": 5}})]
    model.turns = [BOOKINGS, Turn(calls=others), Turn(calls=[("mail", {"text": "hi"})]), HELD]
    run = await fleet.start(planner.plan, "go")
    await shown(run, lambda now: now.questions or now.error)
    await run.answer("yes")
    await stopped(run, model, keep=True)
    requests, keys = len(bank.requests), set(bank.states)

    new, outcome = await resumed(run)
    assert asked(model) == ["turn 4"] and model.entries("send")[0].detail == model.before[-1].detail
    assert len(bank.requests) == requests and len(agent.entries("send")) == 1
    tools = {"book", "book-2", "mail", "airline", "excursion"}
    assert reused(outcome) >= {"model", "model-2", "model-3", *tools}

    assert effects(await new.undo())["book"] == "undone"
    assert bank.balance == 0 and set(bank.states) == keys and len(undone(bank)) == 3


@pytest.mark.rare
async def test_undone_tools_run_again_and_turns_that_see_the_same_are_reused(
    fleet, planner, model, bank, agent
):
    agent.behaviour = Behaviour(chunks=["seat 14C"])
    model.turns = [BOOKINGS, Turn(calls=[("book", {"amount": 1})]), HELD]
    run = await fleet.start(planner.plan, "go")
    await stopped(run, model, keep=["book-2"])
    keys = set(bank.states)
    _, outcome = await resumed(run)
    assert asked(model) == ["turn 3"] and reused(outcome) == {"model", "book-2", "model-2"}
    assert bank.balance == 31 and len(set(bank.states) - keys) == 2


async def test_a_changed_prompt_undoes_first_and_repeats_nothing_irreversible(
    fleet, planner, model, bank
):
    mail = ("mail", {"text": "hi"})
    model.turns = [Turn(calls=[("book", {"amount": 10}), mail]), HELD]
    run = await fleet.start(planner.plan, "go")
    await shown(run, lambda now: now.questions or now.error)
    await run.answer("yes")
    await stopped(run, model, keep=True)
    model.turns = [Turn(calls=[("book", {"amount": 7})]), Turn(calls=[mail]), HELD]
    _, outcome = await resumed(run, "go elsewhere")
    assert asked(model) == ["turn 1", "turn 2", "turn 3"] and "mail" in reused(outcome)
    assert bank.balance == 7 and undone(bank) == ["amount=10 {'held': 10}"]
    assert [each["to"] for each in bank.letters.values()].count("traveller") == 1
    last = model.entries("send")[-1].detail
    *_, made, result = last.get("messages") or last["input"]
    assert (result.get("tool_call_id") or result["call_id"]) in json.dumps(made)


@pytest.mark.rare
async def test_one_kept_tool_is_undone_later_and_then_runs_again(fleet, planner, model, bank):
    model.turns = [BOOKINGS, HELD]
    run = await fleet.start(planner.plan, "go")
    await stopped(run, model, keep=True)
    assert effects(await run.undo("book"))["book-2"] == "kept" and bank.balance == 20
    _, outcome = await resumed(run)
    assert reused(outcome) == {"model", "book-2"} and bank.balance == 30 and len(bank.states) == 3


@pytest.mark.rare
async def test_a_larger_budget_goes_on_past_a_new_worker_and_pays_nothing_twice(
    fleet, planner, model, bank
):
    sources = thrifty, planner
    model.turns = [BOOKINGS, Turn(calls=[("book", {"amount": 1})]), HELD]
    async with fleet.serving(*sources, max_cached_workflows=0):
        run = await fleet.start("thrifty", planner.__name__, budget={"tokens": 210})
        old = await run.outcome()
        assert (old.reason.code, bank.balance) == ("budget-exceeded", 30)
        model.journal.entries.clear()
        model.turns[-1] = Turn(calls=[("mail", {"text": "hi"})])
        model.turns.append(Turn("All booked."))
        new = await run.resume(budget={"tokens": 10_000})
        await shown(new, lambda now: now.questions or now.error)
    await fleet.serve(*sources)
    await new.answer("yes")
    outcome = await new.outcome()
    again = [model.turns[int(each[-1]) - 1] for each in asked(model)]
    assert "turn 1" not in asked(model) and (bank.balance, len(bank.states)) == (31, 3)
    assert outcome.spend.tokens == old.spend.tokens + sum(100 + each.tokens for each in again)


@pytest.mark.rare
async def test_a_tool_of_an_mcp_server_is_reused(fleet, planner, model, tmp_path):
    hotel = Served(tmp_path / "log", {"mcp": [*COMMAND, str(tmp_path / "log")]})
    fleet.config["agents"]["hotel"] = hotel.settings | {"stateless": True}
    model.turns = [call("reserve", name="a"), call("reserve", name="b"), HELD]
    run = await fleet.start(planner.plan, "go")
    await stopped(run, model, keep=True)
    new, _ = await resumed(run)
    assert asked(model) == ["turn 3"] and hotel.names("book") == ["a", "b"]
    await new.undo()
    assert hotel.names("release") == ["b", "a"]


@pytest.mark.parametrize(
    ("shop", "case", "tool"),
    [
        ("pydantic_ai", "helped", "hold"),
        *(
            pytest.param(*each, marks=pytest.mark.rare)
            for each in [
                ("pydantic_ai", "streamed", "pay"),
                ("pydantic_ai", "built", "pay_customer"),
                ("pydantic_ai", "plain", "ask_clerk"),
                ("openai_agents", "streamed", "pay"),
                ("openai_agents", "built", "pay_customer"),
                ("openai_agents", "plain", "ask_clerk"),
                ("openai_agents", "plain", "clerk"),
                ("openai_agents", "plain", "put_aside"),
            ]
        ),
    ],
    indirect=["shop"],
)
async def test_however_a_loop_runs_it_is_reused(shop, model, bank, case, tool):
    model.turns_of["gpt-4o-mini"] = [call("pay", amount=3), Turn("Paid.")]
    arguments = {"ask_clerk": {}, "clerk": {"input": "go"}}.get(tool, {"amount": 5})
    run = await shop.start(case, call(tool, **arguments), call("pay", amount=1), HELD)
    await stopped(run, model, keep=True)
    log = list(bank.log)
    new, _ = await resumed(run)
    assert asked(model) == [f"turn {len(model.turns)}"] and bank.log == log
    await new.undo()
    assert bank.balance == 0


@BOTH
async def test_a_tool_is_not_reused_for_another_customer(shop, model, bank):
    run = await shop.start("built", call("pay_customer", amount=5), HELD)
    await stopped(run, model, keep=True)
    await resumed(run, "built for Bob")
    assert [kind for kind, _ in bank.log] == ["hold", "void", "hold"] and "paid Bob" in shop.told


@pytest.mark.rare
@BOTH
async def test_a_yes_is_not_asked_for_again(shop, model, bank):
    run = await shop.start("plain", call("gated", amount=5), call("pay", amount=1), HELD)
    await shop.question()
    await run.answer("yes")
    await stopped(run, model, keep=True)
    await resumed(run)
    assert asked(model) == ["turn 3"] and len(bank.log) == 2


@pytest.mark.rare
@PYDANTIC
async def test_a_turn_is_asked_again_of_another_model(shop, model, bank, monkeypatch):
    run = await shop.start("helped", call("pay", amount=5), HELD)
    await stopped(run, model, keep=True)
    monkeypatch.setattr(shop.module.AGENTS["helped"].model, "_model_name", "gpt-5")
    await resumed(run)
    assert asked(model) == ["turn 1", "turn 2"]
