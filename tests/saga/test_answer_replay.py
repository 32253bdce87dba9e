"""A worker that replays a run may be shown an answer together with the news that came before it."""

import asyncio
import contextlib

import pytest
from temporalio import workflow
from temporalio.service import RPCError

from countermand import Saga, delegation
from tests.support.fleet import eventually, shown
from tests.support.steps import ask

pytestmark = pytest.mark.heavy


@delegation
async def asker(saga: Saga) -> None:
    signalled = asyncio.Event()
    workflow.set_signal_handler("nudge", signalled.set)
    await signalled.wait()
    await saga.ask("Go on?")
    await ask(saga, "task")


@delegation
async def above(saga: Saga) -> None:
    await saga.delegate(asker)


async def test_a_child_that_is_answered_after_its_workers_death_still_replays(fleet):
    first = await fleet.spawn(__name__)
    run = await fleet.start("above")
    await shown(run, lambda outcome: [each for each in outcome.children if each.task_id])
    child = (await fleet.client()).temporal.get_workflow_handle(f"{run.id}/asker")

    async def nudge():
        """Workflow tasks that give no command are those that a replay joins to the next."""
        with contextlib.suppress(RPCError):
            await asyncio.gather(*(child.signal("nudge") for _ in range(20)))
        return (await run.show()).questions

    await eventually(nudge)

    async def has_told_its_parent():
        *before, last = (await child.fetch_history()).events
        told = any(
            e.HasField("external_workflow_execution_signaled_event_attributes") for e in before
        )
        return told and last.HasField("workflow_task_completed_event_attributes")

    await eventually(has_told_its_parent)
    first.kill()
    await fleet.spawn(__name__)
    await run.answer("yes")
    assert (await run.outcome()).clean
    replayed = await fleet.cli("replay", __name__, "--id", child.id, "--json")
    assert replayed.json["broken"] == []
