"""A root tells its descendants' agents directly, and nothing else about the run changes."""

import asyncio
import threading
import uuid
from itertools import takewhile

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

from countermand import ChildFailed, Saga, delegation
from countermand.client.history import kind
from countermand.model.messages import Tips
from countermand.saga import lifecycle
from countermand.testing import Behaviour
from tests.support.fleet import eventually, shown, stops
from tests.support.steps import ask, do

PASSED_ON = threading.Event()


@delegation
async def leaf(saga: Saga, name: str) -> None:
    try:
        await ask(saga, name)
    except ChildFailed:
        await do(saga, "fallback")


@delegation
async def middle(saga: Saga) -> None:
    try:
        await saga.delegate(leaf, "deep")
    except ChildFailed:
        await do(saga, "fallback")


@delegation
async def sluggish(saga: Saga) -> None:
    try:
        await saga.delegate(middle)
    finally:
        PASSED_ON.wait(60)  # Holds the workflow task that would pass the cancel on.


@delegation
async def top(saga: Saga) -> None:
    await saga.delegate(sluggish)


async def tipped(fleet, run, count):
    """Wait until the root knows of so many live tasks."""
    handle, converter = await fleet.handle(run), (await fleet.client()).temporal.data_converter

    async def known():
        live = set()
        async for event in handle.fetch_history_events():
            signal = event.workflow_execution_signaled_event_attributes
            if signal.signal_name == "countermand.tips":
                [tips] = await converter.decode(signal.input.payloads, [Tips])
                live = (live | {call.key for call in tips.live}) - set(tips.ended)
        return len(live) == count

    await eventually(known)


async def test_a_deep_agent_is_told_at_once_and_its_run_starts_no_fallback(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    PASSED_ON.clear()
    await fleet.serve(top)
    run = await fleet.start("top")
    try:
        await tipped(fleet, run, 1)
        await run.cancel(by="shop")
        [told] = await agent.wait_for("cancel")
        deep = (await fleet.client()).run(f"{run.id}/sluggish/middle/leaf")
        early = await shown(deep, lambda outcome: outcome.reason)
        await asyncio.sleep(1)  # Time for it to close, and its parent to go wrong, if they would.
        assert (early.reason.by, stops(early)) == ("shop", {"deep": "confirmed"})
        assert (await deep.show()).state == "canceling"
    finally:
        PASSED_ON.set()
    outcome = await run.outcome()
    assert told.detail["countermand"]["reason"]["by"] == "shop" and book.begun == []
    [task] = outcome.children[0].children[0].children[0].children
    assert (outcome.clean, task.stop, task.detail) == (True, "confirmed", None)
    assert told.task_id in {read.task_id for read in agent.entries("get")}
    lines = [line.what for line in (await run.audit()).lines if line.source.endswith("/deep")]
    assert lines == ["told", "stopped"]


@pytest.mark.parametrize(
    ("on_cancel", "stop"), [("stop-when-asked-again", "confirmed"), ("keep-working", "unconfirmed")]
)
async def test_an_agent_that_the_root_did_not_stop_is_stopped_by_its_own_run(
    fleet, agent, on_cancel, stop
):
    agent.behaviour = Behaviour(then="wait", on_cancel=on_cancel)
    PASSED_ON.set()
    run = await fleet.start(top, grace=60 if stop == "confirmed" else 2)
    await tipped(fleet, run, 1)
    await run.cancel()
    outcome = await run.outcome()
    [task] = outcome.children[0].children[0].children[0].children
    assert (task.stop, outcome.clean) == (stop, not agent.working)
    assert len(agent.entries("cancel")) > 1


async def reset(fleet, id, before="the end"):
    """To the last workflow task that completed before an event of that kind."""
    temporal = (await fleet.client()).temporal
    events = (await temporal.get_workflow_handle(id).fetch_history()).events
    events = takewhile(lambda event: before not in kind(event), events)
    *_, last = (e for e in events if kind(e) == "workflow_task_completed_event_attributes")
    await temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=id),
            workflow_task_finish_event_id=last.event_id,
            request_id=str(uuid.uuid4()),
        )
    )


async def test_a_reset_at_either_end_causes_no_fallback_and_no_endless_wait(
    fleet, agent, book, monkeypatch
):
    monkeypatch.setattr(lifecycle, "_PARENT_PATIENCE", 0.1)
    agent.behaviour = Behaviour(then="wait")
    PASSED_ON.clear()
    await fleet.serve(top)
    run = await fleet.start("top", grace=1)
    deep = (await fleet.client()).run(f"{run.id}/sluggish/middle/leaf")
    try:
        await tipped(fleet, run, 1)
        await reset(fleet, run.id)
        await run.cancel(by="shop")
        await shown(deep, lambda outcome: outcome.reason or outcome.steps)
    finally:
        PASSED_ON.set()
    await shown(run, lambda outcome: outcome.clean)  # Only its follow-up can reach the child.
    assert book.begun == []
    await reset(fleet, deep.id, before="cancel_requested")
    assert (await deep.outcome()).state == "canceled"


async def test_an_agent_that_fails_by_itself_still_gets_its_fallback(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    PASSED_ON.set()
    run = await fleet.start(top)
    await tipped(fleet, run, 1)
    agent.tasks[0].stop()
    assert (await run.outcome()).state == "completed" and book.log == ["+fallback"]


@delegation
async def committed(saga: Saga) -> None:
    await saga.commit()
    await saga.delegate(leaf, "committed")


@delegation
async def mixed(saga: Saga) -> None:
    await saga.gather(
        saga.delegate(committed),
        saga.delegate(leaf, "finishing", on_cancel="finish"),
        saga.delegate(leaf, "detached", on_cancel="detach"),
        saga.delegate(leaf, "over"),
        saga.delegate(leaf, "plain"),
    )


@delegation
async def above(saga: Saga) -> None:
    await saga.delegate(mixed)


async def test_no_agent_is_told_below_work_that_is_exempt_or_over(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    run = await fleet.start(above, grace=600)
    await agent.wait_for("replied", 5)
    await tipped(fleet, run, 2)
    agent.release("over")
    await tipped(fleet, run, 1)
    await run.cancel()
    await shown(run, lambda outcome: outcome.children[0].children[-1].stop == "confirmed")
    agent.release("committed")
    agent.release("finishing")
    assert (await run.outcome()).clean
    assert {entry.message for entry in agent.entries("cancel")} == {"plain"}
    assert [task.message for task in agent.working] == ["detached"]
