"""What a worker learns after its run has closed still reaches whoever answers for the run."""

import asyncio

import pytest
from temporalio import activity

from countermand import Saga, current_step, delegation
from countermand.testing import Behaviour
from tests.agents.a2a.stubs import greeting, stub
from tests.support.fleet import eventually, reset, shown, stops
from tests.support.steps import ask

pytestmark = pytest.mark.heavy

LATE = {"reply": "late", "reply_delay": 600}


@delegation
async def errand(saga: Saga) -> None:
    await ask(saga, "task")


@pytest.fixture
async def sending(fleet, agent):
    """Starts a run, and gives it once the agent has its message. No look-up can find the task."""
    agent.listing = False

    async def sending(**behaviour):
        plans = iter([Behaviour(**LATE, **behaviour)])
        agent.behaviour = lambda _: next(plans, Behaviour())
        run = await fleet.start("errand")
        await agent.wait_for("started")
        return run, await fleet.handle(run)

    return sending


async def test_a_task_that_is_named_after_its_run_was_terminated_is_stopped(fleet, agent, sending):
    await fleet.serve(errand)
    run, handle = await sending(then="wait")
    await handle.terminate()
    agent.reply_now()
    outcome = await shown(run, lambda outcome: outcome.clean)
    assert (outcome.children[0].task_id, agent.working) == (agent.tasks[0].id, [])


async def test_an_end_that_was_to_go_in_an_activitys_result_is_kept(fleet):
    async def terminate_and_reply(_):
        await (await fleet.client()).temporal.get_workflow_handle(id).terminate()
        return greeting("booked")

    id = f"errand-{fleet.queue}"
    async with stub(terminate_and_reply) as server:
        fleet.config["agents"]["agent"] = {"a2a": server.url}
        run = await fleet.start(errand, id=id)
        outcome = await shown(run, lambda outcome: outcome.clean)
    assert [artifact.text for artifact in outcome.artifacts] == ["booked"]


@pytest.mark.parametrize("closing", ["terminate", "reset"])
async def test_a_task_that_is_named_as_its_worker_leaves_is_stopped(fleet, agent, sending, closing):
    async def close_and_reply():
        await eventually(lambda: worker.is_shutdown)
        await (handle.terminate() if closing == "terminate" else reset(temporal, run.id))
        agent.reply_now()

    temporal = (await fleet.client()).temporal
    async with fleet.serving(errand, drain=60) as worker:
        run, handle = await sending(then="wait", usd="0.5", chunks=1)
        replying = asyncio.create_task(close_and_reply())
    await replying
    await fleet.serve(errand)
    outcome = await shown(run, lambda outcome: outcome.clean)
    assert (agent.working, str(outcome.spend.usd)) == ([], "0.5")


async def test_a_task_that_is_named_after_a_reset_cut_it_off_is_stopped(fleet, agent, sending):
    await fleet.serve(errand)
    run, _ = await sending(then="wait")
    await reset((await fleet.client()).temporal, run.id)
    await shown(run, lambda outcome: "before-reset" in [c.name for c in outcome.children])
    agent.reply_now()
    await shown(run, lambda outcome: outcome.clean)
    assert agent.working == []


@activity.defn
async def outlast_the_run(_: None) -> None:
    await activity.client().get_workflow_handle(activity.info().workflow_id).terminate()
    current_step().spend(usd="2")
    current_step().emit("receipt", "paid")


@delegation
async def paying(saga: Saga) -> None:
    await saga.step(outlast_the_run, None)


async def test_what_a_step_says_after_its_run_was_terminated_is_kept(fleet):
    outcome = await shown(await fleet.start(paying), lambda outcome: outcome.artifacts)
    assert (outcome.artifacts[0].text, outcome.spend.usd) == ("paid", 2)


@delegation
async def rounds(saga: Saga, number: int) -> None:
    if number == 1:
        await saga.race(ask(saga, "task"), saga.branch(_wait, name="person"))
        await saga.continue_as_new(2)
    await saga.ask("Again?")


async def _wait(saga: Saga) -> None:
    await saga.ask("Enough?")


async def test_a_task_that_is_named_after_its_run_continued_as_new_is_stopped(fleet, agent):
    agent.listing, agent.behaviour = False, Behaviour(**LATE, then="wait")
    run = await fleet.start(rounds, 1, grace=0)
    await agent.wait_for("started")
    await shown(run, lambda outcome: outcome.questions)
    await run.answer("yes")
    await shown(run, lambda outcome: [q.text for q in outcome.questions] == ["Again?"])
    agent.reply_now()
    await shown(run, lambda outcome: stops(outcome)["task"] == "confirmed")
    assert agent.working == []
