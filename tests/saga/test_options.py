"""Budgets, supersede keys, ids, and cancels that come before the start."""

import asyncio
from decimal import Decimal

import pytest
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError

from countermand import Budget, Saga, UnknownRun, UsageError, delegation
from countermand.model import names
from countermand.saga import services
from countermand.testing import Behaviour
from tests.support.fleet import shown
from tests.support.steps import ask, do


@delegation
async def spender(saga: Saga, depth: int) -> None:
    if depth == 0:
        await saga.gather(ask(saga, "paid"), ask(saga, "mute"))
    else:
        saga.spend(usd="0.10")
        await saga.delegate(spender, depth - 1, name="below")


async def test_grandchildren_spend_against_the_roots_budget(fleet, agent):
    paid = Behaviour(chunks=4, pace=0.2, usd="0.25", tokens=10, then="wait", stream="repeats")
    agent.when = {"paid": paid, "mute": Behaviour(then="wait")}
    run = await fleet.start(spender, 2, budget="1.00")
    outcome = await run.outcome()
    assert not agent.working and len(agent.entries("canceled")) == 2
    assert (outcome.state, outcome.reason.code) == ("canceled", "budget-exceeded")
    spend = outcome.model_dump(mode="json")["spend"]
    assert (spend["usd"], spend["tokens"], spend["overshoot"]["usd"]) == ("1.20", 40, "0.20")
    assert spend["unreported"] == ["below/below/mute"]
    assert (await (await fleet.handle(run)).describe()).status == WorkflowExecutionStatus.CANCELED


async def test_cost_that_nobody_reported_is_unknown(fleet, agent):
    spend = (await (await fleet.start(spender, 0, budget=0)).outcome()).spend
    assert (spend.usd, spend.tokens, spend.unreported) == (None, None, ["paid", "mute"])


@delegation(budget=Budget(tokens=10))
async def counting(saga: Saga) -> None:
    for number in range(5):
        await do(saga, f"s{number}")
        saga.spend(tokens=5, usd=0.1)


async def test_no_step_follows_the_spend_that_breaks_the_budget(fleet, book):
    outcome = await (await fleet.start(counting)).outcome()
    assert book.log == ["+s0", "+s1", "+s2", "-s2", "-s1", "-s0"]
    assert (outcome.spend.overshoot.tokens, outcome.spend.usd) == (5, Decimal("0.3"))


@delegation
async def draft(saga: Saga, name: str) -> None:
    await do(saga, name)
    await saga.ask("Done?")


async def test_a_newer_run_starts_once_the_older_has_settled(fleet, book):
    book.hold("-old")
    old = await fleet.start(draft, "old", supersede="doc")
    await book.reached("+old")
    other = await fleet.start(draft, "other", supersede="doc", principal="someone else")
    between = await fleet.start(draft, "between", supersede="doc")
    await book.reached("-old", "+other")
    new = await fleet.start(draft, "new", supersede="doc")
    assert (await between.outcome()).reason.by == new.id
    book.release()
    await shown(new, lambda outcome: outcome.questions)
    assert [line for line in book.log if line != "+other"] == ["+old", "-old", "+new"]
    assert (await old.outcome()).reason.code == "superseded"
    assert not (await other.show()).settled


async def test_of_runs_that_start_together_one_survives_and_none_overlap(fleet, book):
    await fleet.serve(draft)
    runs = await asyncio.gather(*(fleet.start(draft, f"r{n}", supersede="k") for n in range(6)))
    began = [(await (await fleet.handle(run)).describe()).start_time for run in runs]
    *older, (_, _, newest) = sorted(zip(began, (run.id for run in runs), runs, strict=True))
    for _, _, run in older:
        assert (await run.outcome()).reason.code == "superseded"
    await shown(newest, lambda outcome: outcome.questions)
    active = set()
    for line in book.log:
        assert line[0] == "-" or not active
        active = active | {line[1:]} if line[0] == "+" else active - {line[1:]}
    assert active == {f"r{runs.index(newest)}"}


async def test_an_id_is_used_once(fleet, book):
    run = await fleet.start(draft, "a", id=fleet.queue)
    await fleet.start(draft, "a", id=run.id)
    await shown(run, lambda outcome: outcome.questions)
    await run.answer("yes")
    await run.outcome()
    assert (await (await fleet.start(draft, "a", id=run.id)).outcome()).state == "completed"
    with pytest.raises(UsageError, match="already used for other input"):
        await fleet.start(draft, "b", id=run.id)
    assert book.begun == ["+a"]


async def test_a_run_cancelled_before_its_start_does_no_work(fleet, book):
    run = (await fleet.client()).run(fleet.queue)
    with pytest.raises(UnknownRun):
        await run.cancel()
    done = await fleet.cli("cancel", run.id, "--before-start", "--by", "shop", "--json")
    assert (done.code, done.json) == (0, {"answer": "accepted"})
    assert (await run.cancel(before_start=True)).answer == "already-canceling"
    outcome = await (await fleet.start(draft, "a", id=run.id)).outcome()
    assert (outcome.state, outcome.clean, outcome.reason.by) == ("canceled", True, "shop")
    assert book.begun == []
    assert [event.type async for event in run.events()] == ["outcome"]


async def test_a_withdrawn_id_closes_even_if_its_client_died_half_way(fleet, monkeypatch):
    monkeypatch.setattr(services, "_SECOND_CALL", 0.1)
    await fleet.serve(draft)
    temporal = await fleet.temporal.connect()
    held = await temporal.start_workflow(names.WITHDRAWN, id=fleet.queue, task_queue=fleet.queue)
    with pytest.raises(WorkflowFailureError):
        await held.result()
    assert (await held.describe()).status == WorkflowExecutionStatus.CANCELED


@pytest.mark.parametrize(
    ("arguments", "memo", "error"),
    [
        ([], {}, "invalid input for draft"),
        ([{"not": "text"}], {}, "invalid input for draft"),
        (["a", "b"], {}, "takes one JSON argument"),
        (["a"], {"countermand": {"dedline": 5}}, "dedline"),
        (["a"], {"countermand": "soon"}, "memo 'countermand' is invalid"),
    ],
)
async def test_a_bad_start_from_another_language_fails_and_does_not_hang(
    fleet, book, arguments, memo, error
):
    await fleet.serve(draft)
    await (await fleet.temporal.connect()).start_workflow(
        "draft", args=arguments, id=fleet.queue, task_queue=fleet.queue, memo=memo
    )
    outcome = await (await fleet.client()).run(fleet.queue).outcome()
    assert (outcome.state, outcome.clean, book.begun) == ("failed", True, [])
    assert error in outcome.error


async def test_options_travel_in_the_memo_of_a_plain_start(fleet, book):
    await fleet.serve(draft)
    memo = {"countermand": {"deadline": "1s"}}
    await (await fleet.temporal.connect()).start_workflow(
        "draft", "a", id=fleet.queue, task_queue=fleet.queue, memo=memo
    )
    outcome = await (await fleet.client()).run(fleet.queue).outcome()
    assert outcome.reason.code == "deadline-exceeded" and "+a" not in book.log[-1:]
