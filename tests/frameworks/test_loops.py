"""The same planner in each real framework, judged by the other sides' logs."""

import asyncio
import json
from importlib import import_module

import pytest
from temporalio.client import Client
from temporalio.worker import Worker

import countermand
from countermand import CountermandPlugin
from countermand.ops.replay import ReplayCheck
from countermand.testing import Behaviour, Turn, explore
from dev.demos.bank import Fault
from tests.agents.mcp.servers import COMMAND, Served
from tests.support.fleet import Fleet, effects, eventually, shown, stops

pytestmark = pytest.mark.heavy

PLANNERS = "tests.frameworks.planners"
FRAMEWORKS = ("with_pydantic_ai", "with_openai_agents", "with_langgraph")
BOOKINGS = Turn("Booking.", calls=[("book", {"amount": 10}), ("book", {"amount": 20})])
ENDLESS = Turn("word " * 5000, pace=0.02)


@pytest.fixture
async def fleet(temporal, agent, model, bank, tmp_path):
    async with Fleet(temporal, tmp_path, {"airline": {"a2a": agent.url}}) as fleet:
        yield fleet


@pytest.fixture(params=FRAMEWORKS)
def planner(request, model):
    return import_module(f"{PLANNERS}.{request.param}")


def refunds(bank):
    return sorted(each["text"] for each in bank.letters.values() if each["to"] == "refunds")


def artifact(outcome, source, name):
    return next(a for a in outcome.artifacts if (a.source, a.name) == (source, name))


async def test_each_turn_and_tool_is_a_step_and_all_tokens_count(
    fleet, planner, model, bank, agent
):
    agent.behaviour = Behaviour(chunks=["seat 14C"])
    others = [("airline", {"message": "fly"}), ("excursion", {"input": {"amount": 5}})]
    model.turns = [BOOKINGS, Turn(calls=[*others, ("whoami", {})]), Turn("All booked.")]
    run = await fleet.start(planner.plan, "go", principal="ann", labels={"tenant": "acme"})
    outcome = await run.outcome()
    assert (outcome.error, outcome.result, outcome.clean) == (None, "All booked.", True)
    assert set(effects(outcome)) == {"model", "book", "book-2", "model-2", "model-3"}
    assert set(stops(outcome)) == {"airline", "excursion"} and bank.balance == 35
    spend = outcome.spend
    assert spend.tokens == 300 + sum(turn.tokens for turn in model.turns) and spend.usd > 0
    assert (spend.estimated, spend.unreported) == (None, ["airline"])
    last = json.dumps(model.entries("send")[-1].detail)
    assert all(words in last for words in ("seat 14C", "ann of acme", "held"))
    assert artifact(outcome, "model-3", "reply").complete

    client = await fleet.client()
    history = await (await fleet.handle(run)).fetch_history()
    summaries = {event.user_metadata.summary.data for event in history.events}
    assert {b'"model-2"', b'"book-2"'} <= summaries
    assert (await ReplayCheck([planner], client.config, "default").check(history)).problem is None


@pytest.mark.parametrize(
    ("planner", "prompt"),
    [*((each, p) for each in FRAMEWORKS for p in ("go", "stubborn")), ("with_a_sync_graph", "go")],
    indirect=["planner"],
)
async def test_a_cancel_closes_the_stream_keeps_the_text_and_undoes_the_tools(
    fleet, planner, model, bank, prompt
):
    model.turns = [BOOKINGS, ENDLESS]
    run = await fleet.start(planner.plan, prompt)
    await shown(run, lambda outcome: len(outcome.artifacts) == 2)
    await run.cancel()
    outcome = await run.outcome()
    await model.wait_for("disconnected", timeout=5)
    assert (outcome.state, outcome.clean, outcome.error) == ("canceled", True, None)
    assert len(model.entries("send")) == 2 and bank.balance == 0
    assert refunds(bank) == ["amount=10 {'held': 10}", "amount=20 {'held': 20}"]
    draft = artifact(outcome, "model-2", "reply")
    written = "".join(entry.detail for entry in model.entries("chunk", "turn 2"))
    assert draft.text and written.startswith(draft.text) and not draft.complete
    conversation = artifact(outcome, "", "conversation")
    said = json.dumps(conversation.parts[0].data)
    assert said.count("This call was undone.") == 2 and "held" not in said
    assert draft.text.strip() in said and not conversation.complete
    assert outcome.spend.estimated == ["model-2"] and outcome.spend.tokens > 100 + BOOKINGS.tokens


async def test_a_cancel_waits_for_a_tool_and_stops_an_agent_and_undoes_a_child(
    fleet, planner, model, bank, agent
):
    agent.behaviour = Behaviour(then="wait")
    model.turns = [
        Turn(calls=[("excursion", {"input": {"amount": 5}})]),
        Turn(calls=[("book", {"amount": 10}), ("airline", {"message": "fly"})], hold=True),
    ]
    bank.faults["hold"] = Fault(wait_after=(gate := asyncio.Event()))
    gate.set()
    run = await fleet.start(planner.plan, "go")
    await model.wait_for("send", 2)
    gate.clear()
    model.release()
    await agent.wait_for("replied")
    await eventually(lambda: bank.balance == 15)
    await run.cancel()
    await agent.wait_for("canceled")
    gate.set()
    outcome = await run.outcome()
    assert outcome.clean and stops(outcome)["airline"] == "confirmed"
    assert refunds(bank) == ["amount=10 {'held': 10}", "amount=5 {'held': 5}"]
    assert bank.balance == 0 and len(model.entries("send")) == 2


async def test_a_budget_cuts_a_turn_off(fleet, planner, model):
    model.turns = [ENDLESS]
    outcome = await (await fleet.start(planner.plan, "go", budget={"tokens": 150})).outcome()
    assert (outcome.reason.code, outcome.clean) == ("budget-exceeded", True)
    await model.wait_for("disconnected", timeout=5)


@pytest.mark.rare
@pytest.mark.parametrize("answer", ["yes", "no"])
async def test_an_irreversible_tool_waits_for_its_approval(fleet, planner, model, bank, answer):
    model.turns = [Turn(calls=[("mail", {"text": "hello"})]), Turn("Sent.")]
    run = await fleet.start(planner.plan, "go")
    asked = await shown(run, lambda outcome: outcome.questions)
    assert asked.questions[0].text == 'Run mail with {"text": "hello"}?' and not bank.letters
    await run.answer(answer)
    outcome = await run.outcome()
    assert outcome.clean and len(bank.letters) == (answer == "yes")
    assert effects(outcome).get("mail") == {"yes": "irreversible", "no": None}[answer]


@pytest.mark.rare
async def test_bad_arguments_go_back_to_the_model_and_a_failed_tool_is_undone(
    fleet, planner, model, bank
):
    bad = [("book", {"amount": "plenty"}), ("excursion", {})]
    model.turns = [Turn(calls=bad), Turn(calls=[("book", {"amount": 13})]), Turn("Sorry.")]
    outcome = await (await fleet.start(planner.plan, "go")).outcome()
    assert len(model.entries("send")) >= 2, outcome.error
    assert outcome.clean and bank.balance == 0 and set(refunds(bank)) == {"amount=13 None"}


@pytest.mark.rare
async def test_a_workers_death_repeats_no_finished_turn_or_tool(fleet, planner, model, bank):
    model.turns = [BOOKINGS, Turn("All booked.", hold=True)]
    worker = await fleet.spawn(planner.__name__)
    run = await fleet.start("plan", "go")
    await shown(run, lambda outcome: len(outcome.artifacts) == 2)
    worker.kill()
    await model.wait_for("disconnected")
    model.release()
    await fleet.serve(planner)
    outcome = await run.outcome()
    assert outcome.result == artifact(outcome, "model-2", "reply").text == "All booked."
    assert [entry.message for entry in model.entries("send")] == ["turn 1", "turn 2", "turn 2"]
    assert len(bank.requests) == 2 and outcome.spend.unreported == ["model-2"]


@pytest.mark.rare
@pytest.mark.parametrize("ours_first", [True, False])
async def test_plugins_work_in_either_order_with_large_values(fleet, planner, model, ours_first):
    model.turns = [Turn("x" * 300_000)]
    ours = CountermandPlugin(planner, config=fleet.config_file)
    plugins = [ours, *planner.PLUGINS] if ours_first else [*planner.PLUGINS, ours]
    temporal = await Client.connect(fleet.temporal.address, plugins=plugins)
    client = await countermand.connect(temporal, task_queue=fleet.queue, config=fleet.config_file)
    async with Worker(temporal, task_queue=fleet.queue):
        outcome = await (await client.start(planner.plan, "go")).outcome()
    assert outcome.result == "x" * 300_000 and list((fleet.folder / "store").glob("*/*"))


async def test_the_explorer_takes_a_frameworks_plugins(fleet, planner, model, bank):
    model.turns = [Turn(calls=[("book", {"amount": 10})]), Turn("Done.")]
    found = await explore(
        *(planner.plan, "go"),
        check=lambda outcome: bank.requests and bank.balance == 0,
        only="cancel during step book",
        config=fleet.config_file,
        temporal=fleet.temporal,
    )
    assert [outcome.state for outcome in found.outcomes.values()] == ["canceled"]


def test_an_effect_for_a_tool_that_does_not_exist_is_refused(model):
    from agents import Agent

    from countermand.frameworks import Effect, openai_agents

    with pytest.raises(countermand.UsageError, match="'boook', which is no tool"):
        openai_agents.SagaPlugin(Agent(name="a"), effects={"boook": Effect(irreversible=True)})


async def test_a_tool_of_an_mcp_server_is_a_child_with_its_undo(fleet, planner, model, tmp_path):
    hotel = Served(tmp_path / "log", {"mcp": [*COMMAND, str(tmp_path / "log")]})
    fleet.config["agents"]["hotel"] = hotel.settings
    model.turns = [Turn(calls=[("reserve", {"name": "a"}), ("reserve", {"nmae": "b"})]), ENDLESS]
    run = await fleet.start(planner.plan, "go")
    await model.wait_for("send", 2)
    await run.cancel()
    outcome = await run.outcome()
    told = json.dumps(model.entries("send")[-1].detail)
    assert "id-a" in told and "Error: " in told
    assert (outcome.clean, set(stops(outcome))) == (True, {"reserve", "reserve-2"})
    assert hotel.names("book") == hotel.names("release") == ["a"]
