"""Undos run for all that may have happened, and a failure unwinds like a cancel."""

import asyncio
from decimal import Decimal

import pytest
from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.common import RetryPolicy

from activities.trip import Order, authorize_card
from compensations.trip import void_card
from countermand import NoEffect, Saga, StepFailed, Undo, delegation, step_key
from countermand.testing import Behaviour
from dev.demos.bank import Fault
from tests.support import steps
from tests.support.fleet import effects, eventually, shown, stops
from tests.support.steps import act, ask, do, revert

ORDER = Order(email="a@example.com", flight="out", stay="inn", price=Decimal("99.50"))
TWICE = RetryPolicy(maximum_attempts=2)


@delegation
async def charge(saga: Saga, timeout: float) -> None:
    await saga.step(authorize_card, ORDER, undo=void_card, timeout=timeout, retry_policy=TWICE)
    await asyncio.sleep(3600)


async def test_a_charge_whose_reply_is_dropped_is_voided_by_its_key(fleet, bank):
    bank.faults["hold"] = Fault(drop_reply=True)
    outcome = await (await fleet.start(charge, 60)).outcome()
    key = bank.requests[0][1]
    assert bank.requests == [("hold", key), ("hold", key), ("void", key)]
    assert bank.log == [("hold", key), ("void", key)] and bank.balance == 0
    assert (outcome.state, outcome.clean) == ("failed", True)
    assert effects(outcome) == {"authorize_card": "undone"}


async def test_a_charge_that_lands_after_its_void_is_refused(fleet, bank):
    bank.faults["hold"] = Fault(wait_before=(late := asyncio.Event()))
    run = await fleet.start(charge, 2)
    await eventually(lambda: bank.requests)
    await run.cancel()
    assert (await run.outcome()).clean
    late.set()
    await eventually(lambda: len(bank.log) > 1)
    assert [kind for kind, _ in bank.log[:2]] == ["void", "refused"] and bank.balance == 0


@delegation
async def three(saga: Saga, careful: bool = False) -> None:
    await do(saga, "a", wait_for_clean=careful)
    await do(saga, "b")
    await do(saga, "c")
    await saga.step(act, "plain")


async def test_a_step_that_raised_is_undone_with_no_result(fleet, book):
    book.failing.add("+c")
    run = await fleet.start(three)
    outcome = await run.outcome()
    assert book.log == ["+a", "+b", "-c", "-b", "-a"]
    assert (book.undos["c"].result, book.undos["b"].result) == (None, "B")
    assert book.undos["c"].step_key == book.keys["+c"][0] != book.keys["+b"][0]
    assert book.undos["a"].reason.code == "dependency-failed"
    assert (outcome.state, outcome.clean) == ("failed", True) and "+c broke" in outcome.error
    assert (await (await fleet.handle(run)).describe()).status == WorkflowExecutionStatus.FAILED


async def test_step_keys_differ_between_runs(fleet, book):
    for _ in range(2):
        await (await fleet.start(three)).outcome()
    assert len(set(book.keys["+a"])) == 2


async def test_a_failed_undo_holds_only_those_that_wait_for_clean(fleet, book):
    book.failing |= {"+plain", "-c"}
    outcome = await (await fleet.start(three, True)).outcome()
    assert book.log == ["+a", "+b", "+c", "-b"]
    assert effects(outcome) == {
        "a": "undo-held",
        "b": "undone",
        "c": "undo-failed",
        "act": "attempted",
    }
    assert outcome.clean is False


async def test_a_cancel_does_not_interrupt_the_undos_of_a_failure(fleet, book):
    book.failing.add("+plain")
    book.hold("-c")
    run = await fleet.start(three)
    await book.reached("-c")
    await (await fleet.handle(run)).cancel()
    book.release()
    outcome = await run.outcome()
    assert book.log[3:] == ["-c", "-b", "-a"]
    assert (outcome.state, outcome.clean) == ("failed", True) and outcome.late_cancel


@pytest.mark.heavy
async def test_a_step_that_outlasts_the_grace_is_unknown_then_undone(fleet, book):
    book.hold("+slow")
    run = await fleet.start(slow, grace=1)
    await book.reached("+slow")
    await run.cancel()
    unclean = await run.outcome()
    assert (unclean.clean, effects(unclean)) == (False, {"a": "undone", "slow": "unknown"})
    await shown(run, lambda outcome: outcome.clean)
    assert book.log == ["+a", "-a", "-slow"]


@delegation
async def slow(saga: Saga) -> None:
    await do(saga, "a")
    await do(saga, "slow", timeout=8)


@delegation
async def fallback(saga: Saga) -> str:
    try:
        return await do(saga, "first")
    except StepFailed as failure:
        assert not saga.cancelling and failure.name == "first"
        return await do(saga, "second")


async def test_a_caught_failure_is_undone_before_the_code_goes_on(fleet, book):
    book.failing.add("+first")
    outcome = await (await fleet.start(fallback)).outcome()
    assert book.log == ["-first", "+second"]
    assert (outcome.result, effects(outcome)) == ("SECOND", {"first": "undone", "second": "kept"})


@delegation
async def mailing(saga: Saga) -> None:
    await saga.step(act, "mail", name="mail", irreversible=True)
    await saga.step(act, "end")


@pytest.mark.parametrize(
    ("failing", "effect", "clean"), [("+end", "irreversible", True), ("+mail", "unknown", False)]
)
async def test_an_irreversible_step_is_declared(fleet, book, failing, effect, clean):
    book.failing.add(failing)
    outcome = await (await fleet.start(mailing)).outcome()
    assert (effects(outcome)["mail"], outcome.clean) == (effect, clean)
    assert [(a.name, a.parts[0].data) for a in outcome.artifacts] == [("mail", "MAIL")] * clean


@activity.defn
def refuse(name: str) -> str:
    steps.current.keys["refuse"].append(step_key())
    raise NoEffect("no such card")


@activity.defn
async def mistyped(name: str) -> int:
    return "not a number"


@activity.defn
async def unmistype(undo: Undo[str, int]) -> None:
    await steps.current.write(f"-{undo.input}")


@activity.defn
async def patient(name: str) -> str:
    await steps.current.write(f"+{name}")
    while True:
        activity.heartbeat()
        await asyncio.sleep(0.05)


@delegation
async def buggy(saga: Saga, bug: str) -> object:
    await do(saga, "a")
    task = asyncio.create_task(ask(saga, "task"))
    await saga.step(act, "gate")
    match bug:
        case "exception":
            return 1 / 0
        case "duplicate name":
            await ask(saga, "task")
        case "unknown agent":
            await saga.delegate("nobody", "hello")
        case "wrong argument":
            await saga.step(act, {"not": "text"})
        case "wrong result":
            await saga.step(mistyped, "m", undo=unmistype)
        case "not an activity":
            await saga.step(len, "text")
        case "no effect":
            await saga.step(refuse, "r", undo=revert)
        case "unsendable result":
            return object()
        case "stray cancel":
            raise asyncio.CancelledError
        case "exit":
            raise SystemExit(1)
    return await task


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("exception", "ZeroDivisionError"),
        ("duplicate name", "'task' is used twice"),
        ("unknown agent", "no agent called 'nobody'"),
        ("wrong argument", "act cannot take this input"),
        ("wrong result", "does not match its return type"),
        ("not an activity", "len is not an activity"),
        ("no effect", "no such card"),
        ("unsendable result", "result is not JSON"),
        ("stray cancel", "nothing cancelled it"),
        ("exit", "called exit"),
    ],
)
async def test_a_bug_in_a_delegation_fails_the_run_and_unwinds_it(fleet, agent, book, bug, message):
    agent.behaviour = Behaviour(then="wait")
    book.hold("+gate")
    run = await fleet.start(buggy, bug)
    await agent.wait_for("replied")
    book.release()
    outcome = await run.outcome()
    assert message in outcome.error
    assert not agent.working and len(agent.tasks) == 1
    assert book.log == ["+a", "+gate", *["-m"] * (bug == "wrong result"), "-a"]
    assert (outcome.state, outcome.clean, stops(outcome)["task"]) == ("failed", True, "confirmed")


@delegation
async def heartbeating(saga: Saga) -> None:
    await saga.step(patient, "p", undo=revert, timeout="1h")


async def test_a_step_that_heartbeats_is_asked_to_stop(fleet, book):
    run = await fleet.start(heartbeating, grace="1h")
    await book.reached("+p")
    await run.cancel()
    assert (await run.outcome()).clean and book.log == ["+p", "-p"]
