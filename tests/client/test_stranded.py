"""A run whose code no longer replays still stops its agents and steps, and can be wound down."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollWorkflowTaskQueueRequest

from countermand import Saga, UsageError, delegation
from countermand.client import listing_lag
from countermand.step import effects
from countermand.testing import Behaviour
from tests.support import steps
from tests.support.fleet import eventually, shown
from tests.support.steps import ask, do, recall, revert

DEPLOYED = {"version": 1}


@activity.defn
async def churn(name: str) -> str:
    steps.current.begun.append(name)
    try:
        while True:
            activity.heartbeat()
            await asyncio.sleep(0.05)
    finally:
        steps.current.log.append("churn ended")


@delegation
async def changed(saga: Saga) -> None:
    if DEPLOYED["version"] == 2:
        await asyncio.sleep(1)
    await do(saga, "card")
    await saga.gather(ask(saga, "task", undo=recall), saga.step(churn, "churn", undo=revert))


@pytest.fixture
async def run(fleet, agent, book, monkeypatch):
    # Where there are `@effect` functions, a retry waits until its run can say what they left.
    monkeypatch.setattr(effects, "declared_here", {})
    DEPLOYED["version"], agent.behaviour = 1, Behaviour(then="wait")
    async with fleet.serving(changed):
        run = (client := await fleet.client()).run(fleet.queue)
        # What happens during a task that the SDK lets time out shows only afterwards.
        quickly = {"task_queue": fleet.queue, "task_timeout": timedelta(seconds=1)}
        await client.temporal.start_workflow("changed", id=run.id, **quickly)
        await shown(run, lambda outcome: outcome.artifacts)
        await book.reached("churn")
        with pytest.raises(UsageError, match="is not stranded"):
            await run.wind_down()
    DEPLOYED["version"], attempts = 2, book.begun.count("churn")
    await fleet.serve(changed)
    await eventually(lambda: book.begun.count("churn") > attempts)
    book.log[:] = [line for line in book.log if line != "churn ended"]
    return run


@pytest.mark.parametrize("door", ["client", "temporal"])
@pytest.mark.heavy
async def test_its_agents_and_steps_stop_and_one_command_runs_its_undos(
    fleet, agent, book, run, door
):
    await (
        run.cancel(note="left")
        if door == "client"
        else (await fleet.handle(run)).cancel(reason="left")
    )
    await agent.wait_for("canceled")
    await eventually(lambda: "churn ended" in book.log)
    await shown(run, lambda outcome: outcome.stranded and outcome.children[0].state == "canceled")
    await listing_lag.until_listed((await fleet.client()).temporal, run.id)
    show, listing, doctor = await asyncio.gather(
        fleet.cli("show", run.id), fleet.cli("ls", "--needs-attention"), fleet.cli("doctor")
    )
    for done in (show, listing, doctor):
        assert f"{run.id} is stranded" in done.out and "undos owed: 3" in done.out
    assert f"countermand wind-down {run.id}" in show.out and "countermand cancel" not in show.out

    done = await fleet.cli("wind-down", run.id, "--json")
    assert (done.code, done.json["clean"]) == (0, True)
    assert book.log == ["+card", "churn ended", "-churn", "-task", "-card"]
    assert book.undos["card"].reason.note == "left"


@pytest.mark.parametrize("feed_fault", ["dead"])
async def test_with_no_feed_its_agents_stop_and_the_old_code_finishes_it(agent, book, run):
    await run.cancel()
    await agent.wait_for("canceled")
    DEPLOYED["version"] = 1
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, book.standing) == ("canceled", True, set())
    assert outcome.children[0].stop == "confirmed"


@delegation
async def changed_while_asking(saga: Saga) -> None:
    if DEPLOYED["version"] == 2:
        await asyncio.sleep(1)
    await do(saga, "card")
    await saga.ask("Go on?")


async def test_it_is_known_though_the_old_worker_died_holding_its_task(fleet, book):
    """Temporal then has a time-out for the first attempt, and nothing for the later ones."""
    DEPLOYED["version"], client = 1, await fleet.client()
    run, temporal = client.run(fleet.queue), client.temporal
    async with fleet.serving(changed_while_asking):
        quickly = {"task_queue": fleet.queue, "task_timeout": timedelta(seconds=1)}
        handle = await temporal.start_workflow("changed_while_asking", id=run.id, **quickly)
        await shown(run, lambda outcome: outcome.questions)
    await handle.signal("anything")
    poll = PollWorkflowTaskQueueRequest(
        namespace=temporal.namespace, task_queue=TaskQueue(name=fleet.queue)
    )
    assert (await temporal.workflow_service.poll_workflow_task_queue(poll)).attempt == 1

    DEPLOYED["version"] = 2
    await fleet.serve(changed_while_asking)
    await shown(run, lambda outcome: outcome.stranded)
    assert (await run.wind_down()).clean and book.log == ["+card", "-card"]
