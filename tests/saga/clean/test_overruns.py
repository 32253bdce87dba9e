"""An attempt that its worker cannot end keeps its run unclean, until it has ended."""

import asyncio
import contextlib
import threading
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.common import RetryPolicy

from countermand import Saga, StepFailed, Undo, delegation
from countermand.model import limits
from tests.support import steps
from tests.support.fleet import effects, eventually, shown
from tests.support.steps import do, revert

pytestmark = pytest.mark.heavy

AT_ONCE = RetryPolicy(timedelta(milliseconds=1), maximum_attempts=2)
may_end = threading.Event()


@pytest.fixture(autouse=True)
async def threads_end(fleet):
    may_end.clear()
    yield
    may_end.set()


def write_late(line):
    may_end.wait(60)
    steps.current.log.append(line)


@activity.defn
def blocks_at_first(name: str) -> str:
    if activity.info().attempt == 1:
        with activity.shield_thread_cancel_exception():
            write_late(f"+{name}")
    else:
        steps.current.log.append(f"+{name}")
    return name


@activity.defn
async def gives_up_on_a_thread(name: str) -> str:
    if activity.info().attempt == 1:
        await asyncio.wait_for(asyncio.to_thread(write_late, f"+{name}"), 0.1)
    steps.current.log.append(f"+{name}")
    return name


WAYS = {
    "time-out": (blocks_at_first, {"timeout": 0.3}),
    "heartbeat": (blocks_at_first, {"heartbeat_timeout": 1}),
    "left-behind": (gives_up_on_a_thread, {}),
}


@delegation
async def seat(saga: Saga, way: str) -> None:
    step, options = WAYS[way]
    await saga.step(step, "seat", name="seat", undo=revert, retry_policy=AT_ONCE, **options)


@delegation
async def outing(saga: Saga, way: str) -> None:
    await (saga.delegate(seat, "time-out") if way == "child" else seat.function(saga, way))
    await saga.ask("Go on?")


@pytest.mark.parametrize("way", [*WAYS, "child"])
async def test_a_run_is_clean_only_once_the_undo_has_followed_the_last_attempt(fleet, book, way):
    run = await fleet.start(outing, way, grace=0.3)
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    outcome = await run.outcome()
    [step] = (outcome.children[0] if way == "child" else outcome).steps
    assert (outcome.clean, step.effect) == (False, "unknown") and "still running" in step.detail
    assert book.log == ["+seat", "-seat"]
    may_end.set()
    await shown(run, lambda outcome: outcome.clean)
    assert book.log == ["+seat", "-seat", "+seat", "-seat"]


async def test_the_undo_waits_for_the_attempt_while_the_grace_lasts(fleet, book):
    run = await fleet.start(outing, "time-out")
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    await shown(run, lambda outcome: outcome.state == "canceling")
    may_end.set()
    assert (await run.outcome()).clean and book.log == ["+seat", "+seat", "-seat"]


async def test_a_later_attempts_success_does_not_make_a_completed_run_clean(fleet, book):
    run = await fleet.start(seat, "time-out")
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean) == ("completed", False)
    may_end.set()
    assert effects(await shown(run, lambda outcome: outcome.clean)) == {"seat": "kept"}


@delegation
async def stuck(saga: Saga) -> None:
    await saga.step(blocks_at_first, "seat", name="seat", undo=revert, timeout=2)


async def test_an_orphans_attempt_is_followed_to_its_end(fleet, book):
    run = await fleet.start(stuck, grace=0.3)
    handle = await fleet.handle(run)

    async def has_begun():
        pending = (await handle.describe()).raw_description.pending_activities
        return pending and pending[0].HasField("last_started_time")

    await eventually(has_begun)
    await handle.terminate()
    await run.wind_down()
    await eventually(lambda: book.log == ["-seat"])
    assert (await run.retry()).clean is False
    may_end.set()
    await shown(run, lambda outcome: outcome.clean)
    assert book.log == ["-seat", "+seat", "-seat"]


@activity.defn
async def blocks_its_loop(name: str) -> None:
    write_late(f"+{name}")


@delegation
async def blocked(saga: Saga) -> None:
    await saga.step(blocks_its_loop, "seat", timeout=0.3)


async def test_an_attempt_that_blocks_its_workers_loop_is_reported(fleet, book):
    """Other workers would go on without it. This test shares the loop, so it reads in a thread."""
    await fleet.serve(blocked)

    async def read():
        with contextlib.suppress(AssertionError):
            run = await fleet.start(blocked)
            await shown(run, lambda o: o.steps and "still running" in (o.steps[0].detail or ""))
            book.log.append("reported")
        may_end.set()

    await asyncio.to_thread(asyncio.run, read())
    assert book.log[:2] == ["reported", "+seat"]


@activity.defn
async def slow_at_first(undo: Undo[str, str]) -> None:
    steps.current.begun.append(f"-{undo.input}")
    if steps.current.begun.count(f"-{undo.input}") == 1:
        try:
            await (
                asyncio.Future() if undo.input == "async" else asyncio.to_thread(may_end.wait, 60)
            )
        finally:
            steps.current.log.append("cancelled")
    steps.current.log.append(f"-{undo.input}")


@delegation
async def undoing_slowly(saga: Saga, how: str) -> None:
    await do(saga, "first")
    await do(saga, how, undo=slow_at_first, undo_timeout=0.3)
    raise ValueError("no")


async def test_an_undo_is_ended_at_its_time_out(fleet, book):
    assert (await (await fleet.start(undoing_slowly, "async")).outcome()).clean
    assert book.log[2:] == ["cancelled", "-async", "-first"]


async def test_an_undo_that_cannot_be_ended_holds_up_its_retry_and_the_next(fleet, book):
    run = await fleet.start(undoing_slowly, "thread")
    await shown(run, lambda outcome: effects(outcome).get("thread") == "unknown" or outcome.settled)
    await asyncio.sleep(limits.ATTEMPT_SLACK)  # Temporal's own retry would come by then.
    assert book.begun[2:] == ["-thread"]
    may_end.set()
    assert (await run.outcome()).clean and book.log[2:] == ["cancelled", "-thread", "-first"]


async def test_an_undo_that_outlasts_the_grace_is_unknown_until_it_has_ended(fleet, book):
    run = await fleet.start(undoing_slowly, "thread", grace=0.3)
    assert effects(await run.outcome()) == {"first": "undone", "thread": "unknown"}
    may_end.set()
    await shown(run, lambda outcome: outcome.clean)
    assert book.begun[2:] == ["-thread", "-first", "-thread"]


@delegation
async def no_undo(saga: Saga) -> None:
    with contextlib.suppress(StepFailed):
        once = RetryPolicy(maximum_attempts=1)
        await saga.step(blocks_at_first, "mail", name="mail", timeout=0.3, retry_policy=once)


async def test_a_step_with_no_undo_is_attempted_once_its_thread_has_ended(fleet, book):
    run = await fleet.start(no_undo, grace=0.3)
    assert effects(await run.outcome()) == {"mail": "unknown"}
    may_end.set()
    assert effects(await shown(run, lambda outcome: outcome.clean)) == {"mail": "attempted"}


@pytest.mark.parametrize("key", [None, "address"])
async def test_an_attempt_that_ends_after_a_clean_close_is_not_forgotten(
    fleet, book, monkeypatch, key
):
    async def frozen(self):
        pass

    monkeypatch.setattr("countermand.worker.steps.overruns.Overrun.give_up", frozen)
    run = await fleet.start(outing, "time-out", supersede=key and fleet.queue)
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    assert (await run.outcome()).clean
    may_end.set()
    if key:  # A newer run may have begun, so the undo needs a person's word.
        await shown(run, lambda outcome: effects(outcome) == {"seat": "undo-held"})
        await run.retry("seat", force=True)
    await eventually(lambda: book.log == ["+seat", "-seat", "+seat", "-seat"])


@activity.defn
def sleeps_through_its_cancel() -> None:
    activity.heartbeat()
    steps.current.begun.append("sleeps")
    may_end.wait(120)


@delegation
async def sleeping(saga: Saga, does: bool) -> None:
    if does:
        await saga.step(sleeps_through_its_cancel)


async def test_a_blocked_thread_holds_up_no_other_run(fleet, book):
    await fleet.serve(sleeping, max_cached_workflows=2)
    run = await fleet.start(sleeping, True, grace=0.3)
    await book.reached("sleeps")
    await run.cancel()
    assert (await run.outcome()).clean is False
    async with asyncio.timeout(60):
        for _ in range(6):
            assert (await (await fleet.start(sleeping, False)).outcome()).clean
