"""A waiting run costs next to no heartbeats, and is still taken over when its worker dies."""

import asyncio

import pytest

from countermand import Saga, delegation
from countermand.testing import Behaviour
from countermand.worker import leases
from tests.support.fleet import eventually, shown


@delegation
async def patient(saga: Saga, name: str) -> str:
    return (await saga.delegate("agent", name)).text


async def watcher(fleet, run):
    [pending] = (await (await fleet.handle(run)).describe()).raw_description.pending_activities
    return pending


async def leased(fleet, name):
    run = await fleet.start("patient", name)
    await shown(run, lambda outcome: outcome.artifacts)

    async def has_long_time_out():
        return (await watcher(fleet, run)).activity_options.heartbeat_timeout.seconds > 600

    await eventually(has_long_time_out)
    return run


@pytest.mark.heavy
async def test_a_dead_workers_waiting_runs_are_taken_over(fleet, agent):
    agent.behaviour = Behaviour(then="wait")
    worker = await fleet.spawn(__name__)
    run = await leased(fleet, "task")
    worker.kill()
    await fleet.serve(patient)
    agent.release()
    outcome = await run.outcome()
    assert (outcome.result, len(agent.tasks)) == (agent.task().output, 1)


async def test_a_leased_watch_sends_no_heartbeat_and_still_ends_in_every_way(
    fleet, agent, monkeypatch
):
    monkeypatch.setattr(leases, "LEASE_AFTER", 0)
    monkeypatch.setattr(leases, "WORKER_HEARTBEAT", 0.2)
    agent.behaviour = Behaviour(then="wait")
    async with fleet.serving(patient):
        runs = await asyncio.gather(*(leased(fleet, name) for name in ("done", "stop", "drain")))
        sent_at = (await watcher(fleet, runs[0])).last_heartbeat_time
        await asyncio.sleep(3.5)  # Past the first heartbeat of a watch that has no lease.
        assert (await watcher(fleet, runs[0])).last_heartbeat_time == sent_at
        agent.release("done")
        await runs[1].cancel()
        assert [(await run.outcome()).state for run in runs[:2]] == ["completed", "canceled"]
    await fleet.serve(patient)
    agent.release("drain")
    assert (await runs[2].outcome()).result == agent.task("drain").output
