"""Work that began before the point of a reset may have moved on in the cut-off history."""

import pytest
from starlette.responses import Response
from temporalio import activity
from temporalio.exceptions import ApplicationError

from countermand import NoEffect, Saga, delegation
from countermand.model import names
from countermand.testing import Behaviour
from tests.agents.a2a.stubs import result, stub
from tests.support import steps
from tests.support.fleet import effects, eventually, reset, shown
from tests.support.steps import act, ask, do, recall, revert

pytestmark = pytest.mark.heavy


@delegation
async def errand(saga: Saga) -> None:
    await ask(saga, "task", undo=recall)
    await saga.ask("Go on?")


def an_activity_ended(event):
    return event.HasField("activity_task_completed_event_attributes")


async def test_a_task_that_was_refused_before_a_reset_and_sent_since_is_undone(fleet, agent, book):
    agent.behaviour = Behaviour(reply="rate-limited")
    async with fleet.serving(errand):
        run = await fleet.start(errand)
        await shown(run, lambda outcome: outcome.questions)
    await reset((await fleet.client()).temporal, run.id, an_activity_ended)
    await run.cancel()
    await fleet.serve(errand)
    assert (await run.outcome()).clean
    assert len(agent.tasks) == 1 and book.log == ["-task"]


async def test_a_task_that_was_sent_since_the_point_of_a_reset_is_watched(fleet, agent):
    agent.behaviour = Behaviour(reply="rate-limited", then="wait")
    run = await fleet.start(errand)
    await shown(run, lambda outcome: outcome.artifacts)
    temporal = (await fleet.client()).temporal
    await reset(temporal, run.id, lambda event: event.HasField("timer_fired_event_attributes"))
    agent.release()
    outcome = await shown(run, lambda outcome: outcome.questions)
    assert [child.state for child in outcome.children] == ["completed"] and len(agent.tasks) == 1


@pytest.mark.parametrize("replies", [True, False])
async def test_a_reset_to_before_an_answer_does_not_hide_the_task_that_it_began(fleet, replies):
    states = {}

    def task(id):
        return {"id": id, "contextId": "c", "status": {"state": f"TASK_STATE_{states[id]}"}}

    def takes_answers_as_tasks(request):
        method, id = request.sent["method"], request.sent["params"].get("id")
        if method == "CancelTask":
            states[id] = "CANCELED"
        if method in ("GetTask", "CancelTask"):
            return result(task(id))
        id = f"task-{len(states)}"
        states[id] = "WORKING" if states else "INPUT_REQUIRED"
        is_lost = id == "task-1" and not replies
        return Response(status_code=504) if is_lost else result({"task": task(id)})

    async with stub(takes_answers_as_tasks) as server:
        fleet.config["agents"]["agent"] = {"a2a": server.url}
        async with fleet.serving(errand):
            run = await fleet.start(errand)
            await shown(run, lambda outcome: outcome.questions)
            await run.answer("this one")
            await eventually(lambda: "task-1" in states)
            await shown(run, lambda outcome: not replies or outcome.children[0].task_id == "task-1")
        await reset((await fleet.client()).temporal, run.id, an_activity_ended)
        await run.cancel()
        await fleet.serve(errand)
        outcome = await run.outcome()
    assert (outcome.clean, states["task-1"]) == (replies, "CANCELED" if replies else "WORKING")


@activity.defn
async def charge_once(name: str) -> str:
    if f"+{name}" in steps.current.log:
        await steps.current.write("declined")
        raise NoEffect("the card has no credit left")
    return await act(name)


@delegation
async def purchase(saga: Saga) -> None:
    await saga.step(charge_once, "card", undo=revert)
    await saga.ask("Go on?")


@activity.defn
async def fails_if_repeated(name: str) -> str:
    if f"+{name}" in steps.current.begun:
        raise ApplicationError("it is locked", non_retryable=True)
    return await act(name)


@delegation
async def export(saga: Saga) -> None:
    await saga.step(fails_if_repeated, "file", name="file")


async def give_a_workflow_task(handle):
    await handle.signal("begins a workflow task")

    async def has_had_that_task():
        events = (await handle.fetch_history()).events
        return sum(e.HasField("workflow_task_completed_event_attributes") for e in events) == 2

    await eventually(has_had_that_task)


def an_activity_began(event):
    return event.HasField("activity_task_scheduled_event_attributes")


async def test_an_attempt_from_before_a_reset_is_not_ended_by_the_next(fleet, book):
    book.hold("+file")
    run = await fleet.start(export)
    await book.reached("+file")
    await give_a_workflow_task(await fleet.handle(run))
    await reset((await fleet.client()).temporal, run.id, an_activity_began)
    outcome = await run.outcome()
    assert book.log == []  # It is still at work.
    assert (outcome.clean, effects(outcome)) == (False, {"file": "unknown"})


async def test_a_step_that_a_reset_hands_out_again_cannot_deny_its_first_effect(fleet, book):
    book.hold("+card", "declined")
    run = await fleet.start(purchase)
    await book.reached("+card")
    await give_a_workflow_task(await fleet.handle(run))
    book.release("+card")
    await shown(run, lambda outcome: outcome.questions)
    temporal = (await fleet.client()).temporal
    await reset(temporal, run.id, an_activity_began)
    await shown(run, lambda outcome: outcome.children)  # It has taken in what was cut off.
    book.release()
    assert (await run.outcome()).clean and "-card" in book.log


@delegation
async def approved(saga: Saga) -> None:
    await do(saga, "card")
    await saga.ask("Go on?")
    await saga.ask("And now?")


@pytest.mark.parametrize("signal", [names.CANCEL, names.GO])
async def test_an_answer_that_a_reset_repeats_just_before_a_signal_still_replays(
    fleet, book, signal
):
    async with fleet.serving(approved):
        run = await fleet.start(approved)
        await shown(run, lambda outcome: outcome.questions)
        await run.answer("yes")
    handle = await fleet.handle(run)
    events = (await handle.fetch_history()).events
    began = [e for e in events if e.HasField("workflow_task_started_event_attributes")]
    await reset((await fleet.client()).temporal, run.id, began[-1].__eq__)
    await (await fleet.handle(run)).signal(signal)
    await fleet.serve(approved)
    if signal != names.CANCEL:
        await shown(run, lambda outcome: [q for q in outcome.questions if q.text == "And now?"])
        await run.cancel()
    assert (await run.outcome()).clean and not book.standing
    replayed = await fleet.cli("replay", __name__, "--id", run.id, "--json")
    assert replayed.json["broken"] == []
