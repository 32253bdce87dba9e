"""A watch heartbeats less as it ages. That disturbs no agent, and holds no cancel up."""

import asyncio
import contextlib
from datetime import timedelta

import pytest
from temporalio import activity

from countermand import Saga, delegation
from countermand.model import names
from countermand.saga import loop
from countermand.saga import watches as in_the_run
from countermand.testing import Behaviour
from countermand.worker.tasks import watches
from tests.support.fleet import eventually, reset, stops

pytestmark = pytest.mark.heavy

HOUR = 3600


@delegation(grace="1h")
async def patient(saga: Saga, name: str) -> str:
    on_cancel = "finish" if name == "finishes" else "cancel"
    return (await saga.delegate("agent", name, name="task", on_cancel=on_cancel)).text


@pytest.fixture(autouse=True)
def ageing_at_once(monkeypatch, agent):
    monkeypatch.setattr(watches, "PACES", ((0.1, HOUR / 2), (0.1, HOUR)))
    agent.behaviour = Behaviour(then="wait")


def is_renewal(event):
    return event.workflow_execution_signaled_event_attributes.signal_name == names.RENEWAL


async def slowed(fleet, run, silence=HOUR):
    """Wait until the run's only activity has that heartbeat time-out."""
    handle = await fleet.handle(run)

    async def is_slow():
        pending = (await handle.describe()).raw_description.pending_activities
        return [each.activity_options.heartbeat_timeout.seconds for each in pending] == [silence]

    await eventually(is_slow)
    return run


async def waiting(fleet, agent, name, silence=HOUR):
    run = await fleet.start("patient", name)
    await agent.wait_for("replied", containing=name)
    return await slowed(fleet, run, silence)


@contextlib.asynccontextmanager
async def dying(fleet):
    """A worker that has died as the block ends, as far as Temporal can tell of its watches."""
    stand_for = watches.Watches._stand_for

    async def never_ends(self, watch):
        result = await stand_for(self, watch)
        return None if result is None else activity.raise_complete_async()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watches.Watches, "_stand_for", never_ends)
        async with fleet.serving(patient):
            yield


async def test_an_old_watch_keeps_its_one_connection_and_ends_in_every_way(fleet, agent):
    async with fleet.serving(patient):
        ends = ("done", "stop", "drain")
        runs = await asyncio.gather(*(waiting(fleet, agent, name) for name in ends))
        assert not agent.entries("disconnected")
        agent.release("done")
        await runs[1].cancel()
        assert (await runs[0].outcome()).result == agent.task("done").output
        assert stops(await runs[1].outcome()) == {"task": "confirmed"}
    await fleet.serve(patient)
    agent.release("drain")
    assert (await runs[2].outcome()).result == agent.task("drain").output
    assert len(agent.tasks) == len(ends)


async def test_a_dead_workers_old_watch_is_taken_over(fleet, agent, monkeypatch):
    monkeypatch.setattr(in_the_run, "SILENCE", timedelta(seconds=3))
    monkeypatch.setattr(watches, "PACES", ((0.1, 4),))
    async with dying(fleet):
        run = await waiting(fleet, agent, "task", silence=4)
    await fleet.serve(patient)
    agent.release()
    assert ((await run.outcome()).result, len(agent.tasks)) == (agent.task().output, 1)


async def test_a_cancel_does_not_wait_for_a_dead_workers_slow_heartbeat(fleet, agent, monkeypatch):
    async with dying(fleet):
        runs = await asyncio.gather(*(waiting(fleet, agent, n) for n in ("stops", "finishes")))
    monkeypatch.setattr(in_the_run, "SILENCE", timedelta(seconds=1))
    await fleet.serve(patient)
    for run in runs:
        await run.cancel()
    agent.release("finishes")
    outcomes = [await run.outcome() for run in runs]
    assert [(each.state, each.clean) for each in outcomes] == [("canceled", True)] * 2
    assert not agent.working


async def test_a_run_that_is_reset_to_an_old_watch_watches_again(fleet, agent):
    await fleet.serve(patient)
    run = await waiting(fleet, agent, "task")

    await reset((await fleet.client()).temporal, run.id, after=is_renewal)
    agent.release()
    assert ((await run.outcome()).result, len(agent.tasks)) == (agent.task().output, 1)


async def test_a_run_with_no_room_for_another_activity_keeps_the_first(fleet, agent, monkeypatch):
    """Temporal wedges a workflow that has too many, and watches that began together age so."""
    monkeypatch.setattr(loop, "_ROOM", 1)
    run = await fleet.start(patient, "task")
    events = (await fleet.handle(run)).fetch_history_events(wait_new_event=True)
    await anext(event async for event in events if is_renewal(event))
    await agent.wait_for("replied")
    agent.release()
    assert (await run.outcome()).result == agent.task().output
    scheduled = [event.activity_task_scheduled_event_attributes async for event in events]
    assert names.RENEW not in [each.activity_type.name for each in scheduled]
