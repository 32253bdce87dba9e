"""A send that no worker began to make is known not to have left. No other is."""

import asyncio
import contextlib
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.worker import ActivityInboundInterceptor, Interceptor

from countermand import Saga, delegation
from countermand.model import names
from countermand.saga import watches as saga_watches
from countermand.testing import Behaviour
from countermand.worker.tasks import send_records, watches
from tests.support.fleet import eventually, shown, stops
from tests.support.steps import ask


@delegation
async def errand(saga: Saga) -> None:
    await ask(saga, "task")


class Stall(Interceptor):
    """Holds the first send up before the worker's own code sees it, as a partition would."""

    def __init__(self):
        self.began, self.over, self.ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def intercept_activity(self, next):
        stall = self

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                if activity.info().activity_type != names.ATTEND or stall.began.is_set():
                    return await super().execute_activity(input)
                stall.began.set()
                while not stall.over.is_set():
                    with contextlib.suppress(asyncio.CancelledError):  # Nor would a cancel arrive.
                        await stall.over.wait()
                result = await super().execute_activity(input)
                stall.ended.set()
                return result

        return Inbound(next)


@pytest.fixture
async def stall(fleet, agent):
    agent.listing = False
    yield (stall := Stall())
    stall.over.set()


@pytest.mark.parametrize("records", [True, False])
async def test_a_send_that_its_worker_never_got_is_made_again(
    fleet, agent, stall, monkeypatch, records
):
    monkeypatch.setattr(saga_watches, "SILENCE", timedelta(seconds=2))
    if not records:
        monkeypatch.setattr(send_records, "identity", lambda *_: "a worker of 0.1.0")
    await fleet.serve(errand, interceptors=[stall])
    outcome = await (await fleet.start(errand, grace=0)).outcome()
    expected = ("completed", True, 1) if records else ("failed", False, 0)
    assert (outcome.state, outcome.clean, len(agent.tasks)) == expected


async def test_such_a_send_of_a_terminated_run_is_not_started_and_never_leaves(fleet, agent, stall):
    await fleet.serve(errand, interceptors=[stall])
    run = await fleet.start(errand)
    await stall.began.wait()
    await (await fleet.handle(run)).terminate()
    await run.retry()
    assert stops(await shown(run, lambda outcome: outcome.clean)) == {"task": "not-started"}
    stall.over.set()
    await stall.ended.wait()
    assert not agent.entries("send")


@pytest.mark.parametrize("renewed", [False, True])
async def test_later_heartbeats_do_not_wipe_the_record_out(fleet, agent, monkeypatch, renewed):
    monkeypatch.setattr(saga_watches, "SILENCE", timedelta(seconds=4))
    monkeypatch.setattr(watches, "PACES", ((0, 5),) if renewed else ())
    agent.behaviour, agent.listing = Behaviour(reply="never", then="wait"), False
    run = await fleet.start(errand)
    handle, times = await fleet.handle(run), set()
    await agent.wait_for("started")

    async def has_beaten_again():
        for pending in (await handle.describe()).raw_description.pending_activities:
            times.add(pending.last_heartbeat_time.ToNanoseconds())
        return len(times) > 1

    await eventually(has_beaten_again)
    await handle.terminate()
    outcome = await run.retry()
    assert (outcome.clean, stops(outcome)) == (False, {"task": "unconfirmed"})
    assert "look-up failed" in outcome.children[0].detail
