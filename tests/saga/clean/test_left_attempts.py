"""A step that a closed run left in flight is over on a worker's word, long before its time-out."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.common import RetryPolicy

from countermand import Saga, Undo, delegation
from tests.saga.clean.test_late_attempts import Around
from tests.support import steps
from tests.support.fleet import effects, eventually, shown


@activity.defn
def toil() -> None:
    """In a thread, which nothing can end."""
    asyncio.run_coroutine_threadsafe(steps.current.write("+toil"), loop).result()


@activity.defn
async def untoil(undo: Undo) -> None:
    await steps.current.write("-toil")


@delegation
async def long_toil(saga: Saga) -> None:
    policy = RetryPolicy(timedelta(hours=1), maximum_attempts=2)
    await saga.step(toil, timeout="1h", retry_policy=policy, undo=untoil)


@pytest.fixture(autouse=True)
async def note_the_loop():
    global loop
    loop = asyncio.get_running_loop()


@pytest.mark.heavy
async def test_it_is_undone_once_its_worker_says_that_it_has_ended_and_no_sooner(fleet, book):
    book.hold("+toil")
    run = await fleet.start(long_toil, grace=0)
    await book.reached("+toil")
    await (await fleet.handle(run)).terminate()
    for _ in range(2):
        outcome = await run.retry()
        assert outcome.clean is False and book.log == []
    book.release()
    assert effects(await shown(run, lambda outcome: outcome.clean)) == {"toil": "undone"}
    assert book.log[0] == "+toil" and book.log[-1] == "-toil"


async def test_one_that_was_seen_to_fail_needs_no_word_of_its_worker(fleet, book):
    async def awaits_retry():
        pending = (await handle.describe()).raw_description.pending_activities
        return any(each.attempt == 2 for each in pending)

    async def fails(attempt):
        raise RuntimeError("as when its worker shuts down")

    async with fleet.serving(long_toil, toil, untoil, interceptors=[Around("toil", fails)]):
        handle = await fleet.handle(run := await fleet.start("long_toil"))
        await eventually(awaits_retry)
    await handle.terminate()
    await fleet.serve(long_toil, toil, untoil)
    await run.retry()
    assert effects(await shown(run, lambda outcome: outcome.clean)) == {"toil": "undone"}
