"""What a program gets if it asks for nothing."""

import asyncio
import contextlib
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.common import RetryPolicy

from countermand import NoEffect, Saga, StepFailed, Undo, UsageError, delegation
from tests.support import steps
from tests.support.fleet import effects, eventually, shown
from tests.support.steps import do

pytestmark = pytest.mark.heavy

TWICE = RetryPolicy(timedelta(milliseconds=1), maximum_attempts=2)


@delegation
async def leg(saga: Saga, how: str) -> None:
    await (saga.delegate(leg, "plain") if how == "nested" else do(saga, "seat"))
    saga.emit("ticket", "14C")
    if how == "committed":
        await saga.commit()


@delegation
async def journey(saga: Saga, how: str) -> None:
    await saga.delegate(leg, how, **({"adopt": False} if how == "not adopted" else {}))
    if how == "raises":
        raise ValueError("no")
    await saga.ask("Go on?")


@pytest.mark.parametrize("how", ["plain", "raises", "nested", "not adopted", "committed"])
async def test_a_completed_child_is_undone_with_its_parent_unless_told_to_stand(fleet, book, how):
    run = await fleet.start(journey, how)
    await shown(run, lambda outcome: outcome.questions or outcome.settled)
    await run.cancel()
    outcome = await run.outcome()
    assert book.standing == ({"seat"} if how in ("not adopted", "committed") else set())
    assert outcome.clean and outcome.children[0].state == "completed"
    assert outcome.artifacts[0].text == "14C"


@activity.defn
async def send(then: str) -> None:
    if then == "declines":
        raise NoEffect("declined")
    steps.current.log.append("sent")
    if then == "raises":
        raise OSError("the reply was lost")
    if then == "hangs":
        await asyncio.Future()


@delegation
async def sending(saga: Saga, given: tuple[str, dict]) -> None:
    then, options = given
    if options.pop("twice", False):
        options["retry_policy"] = TWICE
    with contextlib.suppress(StepFailed, Exception):
        if options.pop("declared", False):
            with saga.as_step("send", **options):
                minute = timedelta(minutes=1)
                await workflow.execute_activity(
                    send, then, start_to_close_timeout=minute, retry_policy=TWICE
                )
        else:
            await saga.step(send, then, timeout=0.3 if then == "hangs" else 60, **options)


@pytest.mark.parametrize(
    ("then", "options", "sent", "effect"),
    [
        ("raises", {"twice": True}, 2, "attempted"),
        ("hangs", {"twice": True}, 2, "attempted"),
        ("declines", {}, 0, "none"),
        ("raises", {"twice": True, "read_only": True}, 2, "none"),
        ("returns", {"read_only": True}, 1, "none"),
        ("returns", {}, 1, "kept"),
        ("raises", {"irreversible": True}, 1, "unknown"),
        ("raises", {"irreversible": True, "declared": True}, 1, "unknown"),
        ("raises", {"irreversible": True, "twice": True}, 2, "unknown"),
        ("raises", {"irreversible": True, "twice": True, "declared": True}, 2, "unknown"),
    ],
)
async def test_a_step_with_no_undo_says_what_it_may_have_done(
    fleet, book, then, options, sent, effect
):
    outcome = await (await fleet.start(sending, (then, options))).outcome()
    assert (len(book.log), effects(outcome)) == (sent, {"send": effect})
    assert outcome.clean == (effect != "unknown")


@delegation
async def contradictory(saga: Saga) -> None:
    await do(saga, "seat", read_only=True)


async def test_a_read_only_step_takes_no_undo(fleet, book):
    outcome = await (await fleet.start(contradictory)).outcome()
    assert "read_only, so it can have no undo" in outcome.error and book.log == []


@delegation
async def capturing(saga: Saga, read_only: bool) -> None:
    await do(saga, "seat")
    await saga.commit()
    await saga.step(send, "raises", retry_policy=TWICE, read_only=read_only)


@pytest.mark.parametrize("read_only", [False, True])
async def test_what_may_have_acted_after_a_commit_holds_the_earlier_undos(fleet, book, read_only):
    outcome = await (await fleet.start(capturing, read_only)).outcome()
    assert effects(outcome)["seat"] == ("undone" if read_only else "undo-held")
    assert ("-seat" in book.log) == read_only == outcome.clean


@activity.defn
async def through_a_service(undo: Undo[str, str]) -> None:
    if "down" in steps.current.failing:
        steps.current.begun.append("refused")
        raise ConnectionError("the service is down")
    await steps.current.write(f"-{undo.input}")


@delegation
async def failing(saga: Saga, depth: int) -> None:
    if depth:
        await saga.delegate(failing, depth - 1)
    await do(saga, "seat", undo=through_a_service, undo_attempts=1)
    raise ValueError("no")


@pytest.mark.parametrize("depth", [0, 1])
async def test_an_undo_is_tried_until_its_service_is_back(fleet, book, depth):
    book.failing.add("down")
    run = await fleet.start(failing, depth)
    assert (await run.outcome()).clean is False
    await eventually(lambda: book.begun.count("refused") >= 2, timeout=20)
    book.failing.clear()
    await shown(run, lambda outcome: outcome.clean)
    assert book.log == ["+seat", "-seat"]


async def test_an_undo_that_is_refused_for_good_waits_for_a_person(fleet, book):
    book.failing.add("-seat")
    await (run := await fleet.start(failing, 0)).outcome()
    book.failing = {"down"}
    await fleet.start(failing, 0)  # Its tries show that the first run's would have come.
    await eventually(lambda: book.begun.count("refused") >= 3, timeout=20)
    assert book.begun.count("-seat") == 1 and "again" not in (await run.show()).steps[0].detail
    book.failing.clear()
    assert (await run.retry()).clean


@delegation
async def moving(saga: Saga, given: tuple[str, int]) -> None:
    address, depth = given
    if depth:
        await saga.delegate(moving, (address, depth - 1))
        return
    await do(saga, address, undo=through_a_service, undo_attempts=1)
    if address == "old":
        await saga.ask("Is that right?")


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("ended_by", ["the newer run", "a cancel"])
async def test_no_undo_lands_once_a_newer_run_has_begun(fleet, book, ended_by, depth):
    book.failing.add("down")
    older = await fleet.start(moving, ("old", depth), supersede=fleet.queue)
    await shown(older, lambda outcome: outcome.questions)
    if ended_by == "a cancel":
        await older.cancel()
        await older.outcome()
    newer = await fleet.start(moving, ("new", depth), supersede=fleet.queue)
    assert (await newer.outcome()).clean
    book.failing.clear()
    path = "moving/" * depth + "old"
    for step in (None, path):
        with pytest.raises(UsageError, match=f"{newer.id}.*--force"):
            await older.retry(step)
    await asyncio.sleep(1.5)  # The follow-up would have tried by now.
    assert book.log == ["+old", "+new"] and (await older.show()).clean is False
    assert (await older.retry(path, force=True)).clean and book.log[-1] == "-old"


async def test_a_newer_run_waits_for_an_undo_that_is_under_way(fleet, book):
    book.failing.add("down")
    book.hold("-old")
    older = await fleet.start(moving, ("old", 0), supersede=fleet.queue)
    await shown(older, lambda outcome: outcome.questions)
    await older.cancel()
    await older.outcome()
    book.failing.clear()
    await book.reached("-old")
    newer = await fleet.start(moving, ("new", 0), supersede=fleet.queue)
    await asyncio.sleep(1)
    book.release()
    await newer.outcome()
    assert book.log == ["+old", "-old", "+new"]


async def test_a_terminated_run_is_undone_before_the_newer_one_begins(fleet, book):
    older = await fleet.start(moving, ("old", 0), supersede=fleet.queue)
    await shown(older, lambda outcome: outcome.questions)
    await (await fleet.handle(older)).terminate()
    await (await fleet.start(moving, ("new", 0), supersede=fleet.queue)).outcome()
    assert book.log == ["+old", "-old", "+new"]


@activity.defn
async def quote() -> dict:
    return {"id": 7}


@activity.defn
async def by_number(undo: Undo[str, int]) -> None:
    steps.current.undos["seat"] = undo


@delegation
async def mistyped(saga: Saga, takes_text: bool) -> None:
    undo = steps.revert if takes_text else by_number
    with saga.as_step("seat", undo=undo, input="seat", undo_attempts=1):
        await workflow.execute_activity(quote, start_to_close_timeout=timedelta(minutes=1))
    raise ValueError("no")


@pytest.mark.parametrize("takes_text", [True, False])
async def test_an_undo_gets_the_result_or_fails(fleet, book, takes_text):
    outcome = await (await fleet.start(mistyped, takes_text)).outcome()
    assert [undo.result for undo in book.undos.values()] == ['{"id": 7}'] * takes_text
    assert outcome.clean == takes_text
