"""Workers come and go, and runs do not notice."""

import asyncio
import json
import signal

import pytest
from temporalio.worker import Worker

from countermand import Unavailable
from countermand.testing import Behaviour
from countermand.worker import namespace
from countermand.worker.serve import serve_until_stopped
from dev.demos.bank import Fault
from tests.support.fleet import eventually, shown, stops

SERVED = "tests.support.served"


@pytest.mark.parametrize(
    "how", [pytest.param(signal.SIGTERM, marks=pytest.mark.rare), signal.SIGKILL]
)
@pytest.mark.heavy
async def test_ending_a_worker_cancels_no_task_and_another_picks_up_the_watch(
    fleet, agent, bank, how
):
    agent.behaviour = Behaviour(chunks=1, pace=0.2, then="run")
    first = await fleet.spawn(SERVED)
    run = await fleet.start("purchase", ["a", "b"])
    await shown(run, lambda outcome: len(outcome.artifacts) == 2)
    first.send_signal(how)
    assert await first.wait() == (0 if how == signal.SIGTERM else -how)
    await agent.wait_for("chunk", len(agent.entries("chunk")) + 2)
    assert len(agent.working) == 2

    await fleet.serve(SERVED)
    agent.release()
    outcome = await run.outcome()
    assert len(agent.tasks) == 2 and not agent.entries("cancel")
    assert outcome.result == [
        "".join(entry.detail for entry in agent.entries("chunk", name)) for name in "ab"
    ]


@pytest.mark.heavy
async def test_a_cancel_reaches_agents_whose_worker_was_killed(fleet, agent, bank):
    agent.behaviour = Behaviour(then="wait")
    first = await fleet.spawn(SERVED)
    run = await fleet.start("purchase", ["a"])
    await shown(run, lambda outcome: outcome.artifacts)
    first.kill()
    await first.wait()
    done = await fleet.cli("cancel", run.id)
    assert (done.code, done.out) == (0, "accepted\n") and "no worker is polling" in done.err
    await fleet.serve(SERVED)
    outcome = await run.outcome()
    assert not agent.working and bank.balance == 0
    assert (outcome.clean, stops(outcome)) == (True, {"a": "confirmed"})


async def test_a_draining_worker_finishes_its_step_and_logs_with_the_run_id(fleet, agent, bank):
    bank.faults["hold"] = Fault(wait_before=(gate := asyncio.Event()))
    worker = await fleet.spawn(SERVED, stderr=asyncio.subprocess.PIPE)
    run = await fleet.start("purchase", [])
    await eventually(lambda: bank.requests)
    await run.cancel()
    await shown(run, lambda outcome: outcome.state == "canceling")
    worker.terminate()
    lines = []
    while not lines or lines[-1].get("event") != "worker is draining":
        line = await worker.stderr.readline()
        lines.append(json.loads(line) if line != b"a stray print\n" else {})
    gate.set()
    assert await worker.wait() == 0
    await fleet.serve(SERVED)
    assert (await run.outcome()).clean
    assert [kind for kind, _ in bank.requests] == ["hold", "void"]
    assert [line["run"] for line in lines if line.get("event") == "run is canceling"] == [run.id]


@pytest.mark.heavy
async def test_a_run_that_no_worker_knows_fails_with_the_cause(fleet):
    started = await fleet.cli("start", "purchse", "--input", "[]")
    assert started.code == 0 and "no worker is polling" in started.err
    await fleet.spawn(SERVED)
    done = await fleet.cli("show", started.out.strip(), "--wait", "--json")
    assert done.code == 1 and "no delegation called 'purchse'" in done.json["error"]


async def test_a_worker_that_fails_to_start_never_says_that_it_is_up(fleet, monkeypatch):
    async def cut_off(*_):
        raise Unavailable("Temporal has gone")

    monkeypatch.setattr(namespace, "_prepare", cut_off)
    monkeypatch.setattr(Worker, "is_running", True)  # As it is, for as long as it takes to stop.
    said = []
    with pytest.raises(Unavailable):
        await serve_until_stopped(await fleet.client(), [SERVED], ready=said.append)
    assert not said
