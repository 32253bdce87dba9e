"""A reset or Temporal's cancel counts first, though a signal comes in the same workflow task."""

import asyncio

import pytest
from temporalio import workflow

from countermand import Saga, delegation
from countermand.testing import Behaviour
from tests.support.fleet import reset, shown
from tests.support.steps import ask, do


@delegation
async def on_signal(saga: Saga, commits: bool) -> None:
    signalled = asyncio.Event()
    workflow.set_signal_handler("now", signalled.set)
    await do(saga, "first")
    await signalled.wait()
    if commits:
        await saga.commit()
    await ask(saga, "task")


async def waiting(fleet, commits=False):
    run = await fleet.start(on_signal, commits)
    await shown(run, lambda outcome: [step.effect for step in outcome.steps] == ["kept"])
    return run, await fleet.handle(run)


async def test_a_reset_to_a_task_that_a_signal_began_leaves_nothing(fleet, agent):
    agent.behaviour = Behaviour(then="wait")
    run, handle = await waiting(fleet)
    await handle.signal("now")
    await shown(run, lambda outcome: outcome.artifacts)
    temporal = (await fleet.client()).temporal
    await reset(
        temporal, run.id, lambda e: e.HasField("workflow_execution_signaled_event_attributes")
    )
    await agent.wait_for("replied", 2)
    assert agent.working == agent.tasks[1:]
    await run.cancel()
    assert (await run.outcome()).clean and not agent.working


@pytest.mark.parametrize("commits", [False, True])
async def test_a_signal_starts_nothing_once_temporal_has_a_cancel(fleet, agent, book, commits):
    async with fleet.serving(on_signal):
        run, handle = await waiting(fleet, commits)
    await handle.cancel()
    await handle.signal("now")
    await fleet.serve(on_signal)
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, outcome.children) == ("canceled", True, [])
    assert book.log == ["+first", "-first"] and not agent.tasks
