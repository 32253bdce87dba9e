"""What a run leaves behind: the follow-up, the sweep, and an operator's repairs."""

import asyncio
from datetime import timedelta
from decimal import Decimal

import pytest
from temporalio import workflow
from temporalio.client import (
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleIntervalSpec,
    ScheduleSpec,
)

from activities.trip import Order, authorize_card
from compensations.trip import void_card
from countermand import Saga, UsageError, delegation
from countermand.model import names
from countermand.saga.recovery import Recovery
from countermand.testing import Behaviour
from tests.support.fleet import effects, eventually, shown, stops
from tests.support.steps import ask, do, recall

pytestmark = pytest.mark.heavy

ORDER = Order(email="a@example.com", flight="out", stay="inn", price=Decimal(10))
WAIT = Behaviour(chunks=1, then="wait")


@delegation
async def below(saga: Saga) -> None:
    await do(saga, "inner")
    await ask(saga, "far", undo=recall)


@delegation
async def charged(saga: Saga) -> None:
    await saga.step(authorize_card, ORDER, undo=void_card)
    await saga.gather(ask(saga, "one"), ask(saga, "two"), saga.delegate(below))


async def terminated(fleet, run, *others):
    """Terminate runs, and wait until a listing shows that."""
    for each in (*others, run):
        await (await fleet.handle(each)).terminate(reason="an operator's slip")
    client = await fleet.client()

    async def listed():
        return run.id in await client.sweep(dry_run=True)

    await eventually(listed)


async def test_two_sweeps_wind_a_terminated_run_down_once(fleet, agent, bank, book):
    agent.behaviour = WAIT
    run = await fleet.start(charged)
    await shown(run, lambda outcome: len(outcome.artifacts) == 3)
    await terminated(fleet, run)
    before = await run.outcome()
    assert (before.state, before.reason.code, before.clean) == ("failed", "orphaned", False)
    assert {"one", "two"} <= {task.message for task in agent.working} and bank.balance == 10

    client = await fleet.client()
    first, second = await asyncio.gather(fleet.cli("sweep", "--json"), client.sweep())
    assert first.json["orphans"] + second == [run.id]
    after = await shown(run, lambda outcome: outcome.clean)
    key = bank.log[0][1]
    assert bank.requests == [("hold", key), ("void", key)] and not agent.working
    codes = {e.detail["countermand"]["reason"]["code"] for e in agent.entries("cancel")}
    assert codes == {"orphaned"} and book.log == ["+inner", "-far", "-inner"]
    assert (after.state, set(stops(after).values())) == ("failed", {"confirmed"})
    assert [artifact.text for artifact in after.artifacts] == ["chunk 1\n"] * 3
    assert before.timing.settle_ms is after.timing.stop_ms is None
    assert await client.sweep() == []


@delegation
async def errand(saga: Saga) -> None:
    await saga.delegate("agent", "task")


async def test_the_scheduled_sweep_finds_a_terminated_child(fleet, agent, bank, book):
    agent.behaviour, fleet.config["sweep_every"] = WAIT, 1
    run = await fleet.start(charged)
    await shown(run, lambda outcome: len(outcome.artifacts) == 3)
    temporal = (await fleet.client()).temporal
    for id in (f"{run.id}/below", run.id):
        await temporal.get_workflow_handle(id).terminate()
    try:
        await shown(run, lambda outcome: outcome.clean)
    finally:
        await temporal.get_schedule_handle(f"countermand.sweep/{fleet.queue}").delete()
    assert not agent.working and bank.balance == 0 and book.log == ["+inner", "-far", "-inner"]


async def test_a_worker_makes_the_schedule_hourly_and_sweeps_at_once_for_an_orphan(fleet, agent):
    temporal, id = await fleet.temporal.connect(), names.sweep_id(fleet.queue)
    agent.behaviour, fleet.config["sweep_every"] = WAIT, "1m"
    action = ScheduleActionStartWorkflow(names.SWEEP, id=id, task_queue=fleet.queue)
    spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(days=1000))])
    schedule = await temporal.create_schedule(id, Schedule(action, spec))
    client = await fleet.client()
    try:
        async with fleet.serving(errand):
            run = await fleet.start("errand")
            await shown(run, lambda outcome: outcome.artifacts)
        await (await fleet.handle(run)).terminate()
        await eventually(lambda: client.sweep(dry_run=True))
        await fleet.serve(errand)
        await shown(run, lambda outcome: outcome.clean)
        [interval] = (await schedule.describe()).schedule.spec.intervals
    finally:
        await schedule.delete()
    assert not agent.working and interval.every == timedelta(hours=1)


async def test_a_step_that_finished_after_the_last_workflow_task_is_undone(fleet, book):
    book.hold("+b")
    worker = await fleet.serve(three, drain=60)
    run = await fleet.start("three")
    await book.reached("+b")
    stopping = asyncio.create_task(worker.shutdown())
    await eventually(lambda: worker._shutdown_event.is_set())
    await asyncio.sleep(0.2)
    book.release()
    await stopping
    await terminated(fleet, run)
    await fleet.serve(three)
    await (await fleet.client()).sweep()
    await shown(run, lambda outcome: outcome.clean)
    assert book.log[-2:] == ["-b", "-a"] and book.undos["b"].result == "B"


@delegation
async def three(saga: Saga, careful: bool = False) -> None:
    await do(saga, "a", wait_for_clean=careful)
    await do(saga, "b")
    await do(saga, "c", timeout=2)
    raise ValueError("on purpose")


async def test_one_command_retries_just_the_undo_that_failed(fleet, book):
    book.failing.add("-b")
    run = await fleet.start(three)
    outcome = await run.outcome()
    assert (outcome.clean, book.log[3:]) == (False, ["-c", "-a"])
    assert f"countermand retry {run.id} b" in (await fleet.cli("show", run.id)).out
    with pytest.raises(UsageError, match="needs attention, which is: b"):
        await run.retry("a")
    assert (await run.retry()).clean is False

    book.failing.clear()
    done = await fleet.cli("retry", run.id, "b", "--json")
    assert (done.code, done.json["clean"], done.json["state"]) == (0, True, "failed")
    assert book.log[3:] == ["-c", "-a", "-b"] and len(set(book.keys["-b"])) == 1
    assert (await run.retry()).clean and len(book.log) == 6


@delegation
async def above(saga: Saga) -> None:
    await do(saga, "top", wait_for_clean=True)
    await saga.delegate(three, True)


async def test_a_manual_fix_releases_the_undos_that_waited_for_it(fleet, book):
    book.failing.add("-b")
    run = await fleet.start(above)
    assert effects(await run.outcome()) == {"top": "undo-held"}
    await fleet.cli("resolve", run.id, "three/b", "--note", "refunded by phone", "--by", "ops")
    outcome = await shown(run, lambda outcome: outcome.clean)
    assert book.log[4:] == ["-c", "-a", "-top"]
    fixed = outcome.children[0].steps[1]
    assert (fixed.effect, fixed.detail) == ("resolved", "refunded by phone (resolved by ops)")


async def test_an_unconfirmed_child_that_finishes_later_is_recorded_and_undone(fleet, agent, book):
    agent.behaviour = Behaviour(chunks=1, then="run", pace=0.3, on_cancel="unsupported")
    run = await fleet.start(below, grace=1)
    await agent.wait_for("chunk")
    await run.cancel()
    assert stops(await run.outcome()) == {"far": "unconfirmed"} and "-far" not in book.log
    await agent.wait_for("cancel", len(agent.entries("cancel")) + 1)
    agent.release()
    outcome = await shown(run, lambda outcome: outcome.clean)
    assert (outcome.state, stops(outcome)) == ("canceled", {"far": "finished"})
    whole = "".join(entry.detail for entry in agent.entries("chunk"))
    assert outcome.artifacts[0].text == book.undos["far"].result.text == whole


async def test_a_sweep_ends_only_once_the_listing_has_caught_up(fleet, book, late_listing):
    book.hold("+b")
    late_listing.seconds = 3
    run = await fleet.start(three)
    await book.reached("+b")
    await (await fleet.handle(run)).terminate()
    assert await (await fleet.client()).sweep() == [run.id]


@delegation
async def doomed(saga: Saga) -> None:
    await do(saga, "card")
    raise RuntimeError("it fails")


@pytest.mark.filterwarnings("ignore::temporalio.workflow.UnfinishedUpdateHandlersWarning")
async def test_a_retry_that_comes_as_the_follow_up_closes_is_no_error(fleet, book, monkeypatch):
    """So it can while a child's follow-up tells its parent's that it is done."""
    monkeypatch.setattr(workflow, "all_handlers_finished", lambda: True)
    monkeypatch.setattr(Recovery, "is_idle", lambda _: False)
    book.failing.add("-card")
    run = await fleet.start(doomed)
    assert not (await run.outcome()).clean
    book.failing.clear()
    assert (await run.retry()).clean
