"""What an unclean run owes stays in sight and in reach when Temporal has removed the run."""

import uuid

import pytest

from countermand import Saga, delegation
from countermand.client.history.tree import read_run
from countermand.client.rpc import describe, until_closed
from countermand.model import limits, names
from countermand.model.outcome import faults
from tests.support.fleet import effects, eventually, shown, swept
from tests.support.retention import expire, expire_all
from tests.support.steps import do

pytestmark = pytest.mark.heavy


@delegation
async def order(saga: Saga, item: str) -> str:
    await do(saga, item)
    if item.startswith("old"):
        raise ValueError("on purpose")
    return item


@delegation
async def long_order(saga: Saga, again: bool = True) -> None:
    if again:
        await do(saga, "old")
        await saga.continue_as_new(False)
    raise ValueError("on purpose")


@delegation
async def waiting_order(saga: Saga) -> None:
    await do(saga, "old")
    await do(saga, "other")
    await saga.ask("Go on?")


@delegation
async def basket(saga: Saga, is_long: bool) -> None:
    await do(saga, "top", wait_for_clean=True)
    await (
        saga.delegate(long_order, True, name="part")
        if is_long
        else saga.delegate(order, "old", name="part")
    )


async def in_debt(fleet, book, delegation=order, input="old"):
    """A run whose undo has failed, and whose follow-up has taken over."""
    book.failing.add("-old")
    await fleet.serve(order, long_order, basket)
    run = await fleet.start(delegation, input)
    await run.outcome()
    assert (await run.retry()).clean is False
    return run, (await fleet.client()).temporal


async def follow_up_of(temporal, id):
    execution = (await describe(temporal, id)).run_id
    return temporal.get_workflow_handle(names.follow_up_id(id, execution))


async def needing_attention(fleet, run):
    listed = await (await fleet.client()).runs(needs_attention=True, limit=1000)
    return [each for each in listed if each.id == run.id]


async def test_every_reader_gives_an_unclean_run_that_is_past_retention(fleet, book):
    run, temporal = await in_debt(fleet, book)
    follow_up = await follow_up_of(temporal, run.id)
    await expire(temporal, run.id)
    [last] = [event async for event in run.events()]
    for outcome in (await run.outcome(), await run.show(), last.outcome):
        assert (outcome.clean, effects(outcome)) == (False, {"old": "undo-failed"})
    assert (await run.forecast()).answer == (await run.cancel()).answer == "too-late"
    assert await eventually(lambda: needing_attention(fleet, run))

    book.failing.clear()
    assert (await run.retry("old")).clean and book.log == ["+old", "-old"]
    await until_closed(follow_up)
    assert (await run.outcome()).clean and (await run.retry()).clean
    assert ("repair", "old") in [(line.what, line.source) for line in (await run.audit()).lines]


@pytest.mark.parametrize("door", ["ours", "temporal", "temporal, within retention"])
async def test_a_new_run_with_the_same_id_does_not_hide_what_the_old_one_owes(fleet, book, door):
    run, temporal = await in_debt(fleet, book)
    if "within" not in door:
        await expire(temporal, run.id)
    if door == "ours":
        await fleet.start(order, "new", id=run.id)
    else:
        await temporal.start_workflow("order", "new", id=run.id, task_queue=fleet.queue)
    for outcome in (await run.outcome(), await run.show(), await run.retry()):
        assert (outcome.state, outcome.result, outcome.clean) == ("completed", "new", False)
        assert faults(outcome) == [("earlier-run/old", "undo-failed")]
    [listed] = await eventually(lambda: needing_attention(fleet, run))
    assert listed.state == "failed"
    assert "earlier-run/old" in [line.source for line in (await run.audit()).lines]

    book.failing.clear()
    outcome = await run.retry("earlier-run/old" if door == "ours" else None)
    assert (outcome.clean, outcome.children) == (True, [])
    assert book.log == ["+old", "+new", "-old"] and len(set(book.keys["-old"])) == 1


async def test_each_of_two_unclean_runs_with_one_id_is_mended_by_itself(fleet, book):
    run, temporal = await in_debt(fleet, book)
    await expire(temporal, run.id)
    book.failing.add("-older")
    await fleet.start(order, "older", id=run.id)
    await run.outcome()
    outcome = await run.resolve("old", "refunded by phone")
    assert faults(outcome) == [("older", "undo-failed")]
    book.failing.clear()
    assert (await run.retry()).clean and book.log == ["+old", "+older", "-older"]


@pytest.mark.parametrize("is_long", [False, True])
async def test_a_parent_learns_from_the_follow_up_of_a_child_that_is_gone(fleet, book, is_long):
    run, temporal = await in_debt(fleet, book, basket, is_long)
    firsts = {
        id: (await describe(temporal, id)).raw_info.first_run_id
        for id in (run.id, f"{run.id}/part")
    }
    await expire_all(temporal, f"{run.id}/part")
    if is_long:
        await expire(temporal, run.id)
    for id, first in firsts.items():
        assert f"{run.id}/part" in (await read_run(temporal, id, first)).executions
        assert await read_run(temporal, id, str(uuid.uuid4())) is None
    book.failing.clear()
    await run.retry("part/old")
    await shown(run, lambda outcome: outcome.clean)
    assert book.log == ["+top", "+old", "-old", "-top"]


async def test_a_follow_up_that_was_terminated_carries_on_from_its_own_ledger(fleet, book):
    run, temporal = await in_debt(fleet, book)
    await (await follow_up_of(temporal, run.id)).terminate()
    await expire(temporal, run.id)
    assert await eventually(lambda: needing_attention(fleet, run))
    book.failing.clear()
    assert (await run.retry()).clean and book.log == ["+old", "-old"]


async def test_a_follow_up_that_has_continued_as_new_is_found(fleet, book, monkeypatch):
    book.failing.add("-old")
    await fleet.serve(order, waiting_order)
    run, client = await fleet.start(waiting_order), await fleet.client()
    await shown(run, lambda outcome: outcome.questions)
    monkeypatch.setattr(limits, "LAST_EVENTS", 1)
    await (await fleet.handle(run)).terminate()
    await swept(client)
    await shown(run, lambda outcome: effects(outcome)["old"] == "undo-failed")
    monkeypatch.undo()
    follow_up = await (await follow_up_of(client.temporal, run.id)).describe()
    assert follow_up.run_id != follow_up.raw_info.first_run_id
    await expire(client.temporal, run.id)
    await expire(client.temporal, follow_up.id, follow_up.raw_info.first_run_id)
    await (await fleet.start(order, "new", id=run.id)).outcome()
    assert faults(await run.retry()) == [("earlier-run/old", "undo-failed")]
    book.failing.clear()
    assert (await run.retry()).clean and book.log[-1] == "-old"


async def test_the_sweep_keeps_the_index_of_follow_ups_true(fleet, book):
    run, temporal = await in_debt(fleet, book)
    client, index = await fleet.client(), names.follow_up_index_id(run.id)
    await expire(temporal, index)  # The follow-ups of 0.2.0 are in none.
    await expire(temporal, run.id)
    await (await fleet.start(order, "new", id=run.id)).outcome()

    async def swept_until(is_open):
        await client.sweep()
        found = await describe(temporal, index)
        return found is not None and (found.close_time is None) == is_open

    await eventually(lambda: swept_until(True))
    assert (await run.show()).clean is False
    book.failing.clear()
    assert (await run.retry()).clean
    await eventually(lambda: swept_until(False))
