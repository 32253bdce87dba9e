"""A replay that outlasts its workflow task is not done again."""

import threading
import uuid
from datetime import timedelta

import pytest
from temporalio import workflow

from countermand import Saga, delegation
from countermand.client import listing_lag
from countermand.worker import late_replays
from tests.support import talks
from tests.support.fleet import eventually, shown
from tests.support.steps import do

pytestmark = pytest.mark.heavy

may_replay = threading.Event()
lives = []


@delegation
async def slow(saga: Saga) -> None:
    lives.append("began")
    try:
        await do(saga, "first")
        await talks.turn(saga, [talks.message(0, 20_000)])
        if workflow.unsafe.is_replaying():
            may_replay.wait()
        await do(saga, "second")
        await saga.ask("More?")
    finally:
        lives.append("ended")


async def late(fleet):
    """A cancelled run, which a new worker is replaying past the time-out of its task."""
    may_replay.clear()
    client = await fleet.client()
    async with fleet.serving(slow, talks.answer):
        options = {"task_queue": fleet.queue, "task_timeout": timedelta(seconds=2)}
        handle = await client.temporal.start_workflow("slow", id=uuid.uuid4().hex, **options)
        await shown(run := client.run(handle.id), lambda outcome: outcome.questions)
    lives.clear()
    await fleet.serve(slow, talks.answer)
    await run.cancel()
    await shown(run, lambda outcome: "slow to replay" in str(outcome.warnings))
    return run


async def test_a_late_replay_is_shown_and_counts(fleet, book):
    try:
        run = await late(fleet)
        client = await fleet.client()
        await listing_lag.until_listed(client.temporal, run.id)
        listed = await client.runs(needs_attention=True)
    finally:
        may_replay.set()
    assert "slow to replay" in next(each.trouble for each in listed if each.id == run.id)
    assert (await run.outcome()).clean
    assert book.log == ["+first", "+second", "-second", "-first"]
    assert lives == ["began", "ended"]


async def test_a_replay_that_is_given_up_is_ended_and_the_run_is_replayed_anew(
    fleet, book, monkeypatch
):
    monkeypatch.setattr(late_replays, "KEPT_SECONDS", 0)
    try:
        run = await late(fleet)
    finally:
        may_replay.set()
    assert (await run.outcome()).clean and not book.standing
    await eventually(lambda: sorted(lives) == ["began", "began", "ended", "ended"])
