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


@delegation
async def twice_asked(saga: Saga) -> None:
    await do(saga, "first")
    await saga.ask("Go on?", name="one")
    await saga.ask("Sure?", name="two")


async def test_a_reset_that_repeats_an_answer_too_early_still_replays(fleet):
    def asks(name):
        return lambda outcome: [question.name for question in outcome.questions] == [name]

    async with fleet.serving(twice_asked):
        run = await fleet.start(twice_asked)
        await shown(run, asks("one"))
        await run.answer("yes")
        await shown(run, asks("two"))
        ended = "activity_task_completed_event_attributes"
        await reset((await fleet.client()).temporal, run.id, lambda event: event.HasField(ended))
        await shown(run, lambda outcome: outcome.children and asks("one")(outcome))
    await fleet.serve(twice_asked)
    await run.cancel()
    outcome = await shown(run, lambda outcome: outcome.stranded or outcome.clean)
    assert not outcome.stranded
