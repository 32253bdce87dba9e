"""Questions, approvals and the point of no return, on the shipped trip where it has them."""

import asyncio
from decimal import Decimal

import pytest

from activities.trip import Order
from countermand import Saga, StepFailed, TooLate, UsageError, delegation
from countermand.testing import Behaviour
from dev.demos.bank import Fault
from tests.support.fleet import effects, eventually, shown
from tests.support.steps import ask, do
from workflows.trip import trip

ORDER = Order(email="a@example.com", flight="out", stay="inn", price=Decimal(640))


def kinds(bank):
    return [kind for kind, _ in bank.log]


@pytest.fixture
async def waiting(fleet, agent, bank):
    """A trip that waits for its approval."""
    fleet.config["agents"] |= {name: {"a2a": agent.url} for name in ("airline", "hotel")}
    run = await fleet.start(trip, ORDER)
    await shown(run, lambda outcome: outcome.state == "input-required")
    return run


async def test_an_approved_trip_is_paid_for(fleet, waiting, bank):
    assert f"countermand answer {waiting.id} yes|no" in (await fleet.cli("show", waiting.id)).out
    with pytest.raises(UsageError, match="yes, no"):
        await waiting.answer("maybe")
    assert (await fleet.cli("answer", waiting.id, "Yes")).code == 0
    outcome = await waiting.outcome()
    assert kinds(bank) == ["hold", "capture", "letter"] and bank.balance == 640
    assert (outcome.state, outcome.clean, outcome.result["email"]) == (
        "completed",
        True,
        ORDER.email,
    )


async def test_a_declined_trip_leaves_the_bank_at_zero(waiting, bank):
    await waiting.answer(False, by="traveller")
    outcome = await waiting.outcome()
    assert kinds(bank) == ["hold", "letter", "letter", "void"] and bank.balance == 0
    assert [letter["to"] for letter in bank.letters.values()] == ["hotel", "airline"]
    assert (outcome.state, outcome.reason.code, outcome.reason.by) == (
        "canceled",
        "declined",
        "traveller",
    )


async def test_an_approval_after_the_cancel_does_nothing_and_says_so(fleet, waiting, bank):
    bank.faults["void"] = Fault(wait_before=(gate := asyncio.Event()))
    await (await fleet.handle(waiting)).signal("cancel", {})
    with pytest.raises(TooLate):
        await waiting.answer("yes")
    gate.set()
    await waiting.outcome()
    done = await fleet.cli("answer", waiting.id, "yes")
    assert done.code == 4 and "too late" in done.err
    assert "capture" not in kinds(bank) and bank.balance == 0


async def test_a_cancel_after_the_commit_is_only_recorded(waiting, bank):
    bank.faults["capture"] = Fault(wait_before=(gate := asyncio.Event()))
    await waiting.answer("yes")
    await eventually(lambda: bank.requests[-1][0] == "capture")
    assert (await waiting.cancel(by="shop")).answer == "too-late"
    gate.set()
    outcome = await waiting.outcome()
    assert (outcome.state, outcome.late_cancel.by, bank.balance) == ("completed", "shop", 640)


async def test_a_failure_after_the_capture_holds_the_earlier_undos(waiting, bank):
    bank.faults["letter"] = Fault(refuse=True)
    await waiting.answer("yes")
    outcome = await waiting.outcome()
    assert kinds(bank) == ["hold", "capture"]
    assert (outcome.state, outcome.clean) == ("failed", False)
    assert list(effects(outcome).values()) == ["undo-held", "irreversible", "unknown"]
    await waiting.resolve("email_tickets", "sent by hand")
    assert effects(await waiting.show())["authorize_card"] == "undo-held"


async def test_a_failure_after_the_commit_unwinds_if_nothing_took_effect(waiting, bank):
    bank.states[bank.log[0][1]] = "voided"
    await waiting.answer("yes")
    outcome = await waiting.outcome()
    assert (outcome.state, outcome.clean, len(bank.letters)) == ("failed", True, 2)


@delegation
async def inner(saga: Saga) -> str:
    return (await ask(saga, "curious")).text


@delegation
async def outer(saga: Saga) -> list[str]:
    async def colour(saga: Saga) -> str:
        return await saga.ask("Which colour?")

    return await saga.gather(saga.delegate(inner), saga.branch(colour))


@pytest.mark.parametrize("then", ["ask", "ask-auth"])
async def test_an_agents_question_is_answered_at_the_root(fleet, agent, then):
    agent.behaviour = Behaviour(chunks=0, then=then, question="Which year?")
    run = await fleet.start(outer)
    so_far = await shown(run, lambda outcome: len(outcome.questions) == 2)
    assert {q.name: q.text.removeprefix("authorization required: ") for q in so_far.questions} == {
        "inner/curious": "Which year?",
        "colour/question": "Which colour?",
    }
    with pytest.raises(UsageError, match="several questions"):
        await run.answer("red")
    await run.answer("red", to="colour/question")
    handle = await fleet.handle(run)

    async def visible():
        memo = await (await handle.describe()).memo_value("countermand.status")
        return memo["state"] == "input-required"

    await eventually(visible)
    await run.answer("1999")
    year, colour = (await run.outcome()).result
    assert [entry.detail for entry in agent.entries("answered")] == ["1999"]
    assert "1999" in year and colour == "red" and len(agent.tasks) == 1


async def test_a_task_that_waits_for_an_answer_is_cancelled(fleet, agent):
    agent.behaviour = Behaviour(then="ask")
    run = await fleet.start(inner)
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    assert (await run.outcome()).clean and len(agent.entries("canceled")) == 1


@delegation
async def impatient(saga: Saga) -> None:
    await do(saga, "a")
    try:
        await saga.ask("Anyone?", timeout=0.1)
    except StepFailed:
        await saga.approve("Then shall I?", timeout=0.1)
    await do(saga, "b")


async def test_an_unanswered_question_raises_and_an_unanswered_approval_cancels(fleet, book):
    outcome = await (await fleet.start(impatient)).outcome()
    assert book.log == ["+a", "-a"]
    assert (outcome.state, outcome.reason.code) == ("canceled", "deadline-exceeded")


@delegation
async def hasty(saga: Saga, where: str) -> None:
    async def commit(saga: Saga) -> None:
        await saga.commit()

    if where == "branch":
        await saga.branch(commit)
    task = asyncio.create_task(saga.ask("Well?"))
    await do(saga, "a")
    await saga.commit()
    await task


@pytest.mark.parametrize(("where", "error"), [("branch", "outside the branch"), ("live", "ended")])
async def test_commit_is_refused_in_a_branch_and_with_live_work(fleet, book, where, error):
    outcome = await (await fleet.start(hasty, where)).outcome()
    assert error in outcome.error and not outcome.committed
