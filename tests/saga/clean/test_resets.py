"""What a reset cuts off is stopped and undone by the run that carries on."""

import pytest

from countermand import Saga, delegation
from countermand.addons.resets import worker as resets
from countermand.client.history.tree import read_child, read_tree
from countermand.model import names
from countermand.model.calls import Report
from countermand.testing import Behaviour
from tests.support.fleet import effects, eventually, reset, shown, swept
from tests.support.steps import ask, do, recall

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def agent_waits(agent):
    agent.behaviour = Behaviour(then="wait")


@delegation
async def leg(saga: Saga, waits: bool) -> None:
    await do(saga, f"leg-{waits}")
    if waits:
        await ask(saga, "below")


@delegation
async def tour(saga: Saga, deep: bool) -> None:
    await do(saga, "card")
    await do(saga, "room")
    if deep:
        await saga.delegate(leg, False, adopt=False)
    await (saga.delegate(leg, True) if deep else ask(saga, "guide", undo=recall))


def balance(book):
    """For each thing, how often it was done less how often it was undone."""
    things = {line[1:] for line in book.log if line[0] == "+"}
    return {
        n: count for n in things if (count := book.log.count(f"+{n}") - book.log.count(f"-{n}"))
    }


async def working(fleet, agent, deep=False):
    run = await fleet.start(tour, deep)
    await shown(run, lambda outcome: outcome.artifacts)
    return run, (await fleet.client()).temporal


@pytest.mark.parametrize("deep", [False, True])
async def test_a_reset_to_the_first_task_then_a_cancel_leaves_nothing(fleet, agent, book, deep):
    run, temporal = await working(fleet, agent, deep)
    await reset(temporal, run.id)
    await agent.wait_for("replied", 2)
    assert agent.working == agent.tasks[1:]
    assert set(balance(book).values()) == {1}
    assert len(set(book.keys["+card"])) == 2  # The first key has been undone, and is refused.
    await run.cancel()
    outcome = await run.outcome()
    assert outcome.clean and not agent.working
    assert balance(book) == ({"leg-False": 1} if deep else {})
    assert effects(outcome.children[0]) == {"card": "undone", "room": "undone"}
    assert await (await fleet.client()).sweep() == []


async def test_a_cut_off_child_that_hears_of_a_cancel_first_is_let_close(
    fleet, agent, book, monkeypatch
):
    book.hold("+leg-True")
    labels, client = {"tenant": "acme"}, await fleet.client()
    run = await fleet.start(tour, True, labels=labels)
    await book.reached("+leg-True")

    async def read_late(*arguments, read=resets.read_cut_off):
        await shown(client.run(f"{run.id}/leg-2"), lambda outcome: outcome.state == "canceling")
        return await read(*arguments)

    monkeypatch.setattr(resets, "read_cut_off", read_late)
    await reset(client.temporal, run.id)
    await client.cancel_all(labels=labels)
    book.release()
    assert (await run.outcome()).clean and not agent.working


async def test_a_reset_to_the_middle_keeps_what_came_before_it(fleet, agent, book):
    run, temporal = await working(fleet, agent)
    await reset(temporal, run.id, lambda e: e.HasField("activity_task_completed_event_attributes"))
    await agent.wait_for("replied", 2)
    agent.release()
    outcome = await run.outcome()
    assert book.log == ["+card", "+room", "-guide", "-room", "+room"]
    assert [task.state for task in agent.tasks] == ["canceled", "completed"]
    assert (outcome.state, outcome.clean) == ("completed", True)


async def test_two_resets_leave_nothing(fleet, agent, book):
    run, temporal = await working(fleet, agent)
    first = (await temporal.get_workflow_handle(run.id).describe()).run_id
    await reset(temporal, run.id)
    await agent.wait_for("replied", 2)
    await shown(run, lambda outcome: len(outcome.artifacts) == 2)
    await reset(temporal, run.id, execution=first)
    await agent.wait_for("replied", 3)
    await run.cancel()
    assert (await run.outcome()).clean
    assert not agent.working and balance(book) == {}


async def test_a_reset_run_is_unclean_while_the_task_that_was_cut_off_works(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait", on_cancel="keep-working")
    run = await fleet.start(tour, False, grace=1)
    await shown(run, lambda outcome: outcome.artifacts)
    agent.behaviour = Behaviour()
    await reset((await fleet.client()).temporal, run.id)
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, len(agent.working)) == ("completed", False, 1)
    agent.release()
    await shown(run, lambda outcome: outcome.clean)
    assert "-guide" in book.log


async def test_a_run_that_is_terminated_just_after_a_reset_is_swept_whole(fleet, agent, book):
    async with fleet.serving(tour):
        run, temporal = await working(fleet, agent)
    await reset(temporal, run.id)
    await temporal.get_workflow_handle(run.id).terminate()
    await fleet.serve(tour)
    await swept(await fleet.client())
    await shown(run, lambda outcome: outcome.clean)
    assert not agent.working and balance(book) == {}


async def test_a_dead_worker_cannot_hold_up_the_reading_of_what_was_cut_off(fleet, agent, book):
    run, temporal = await working(fleet, agent)
    await reset(temporal, run.id)
    await agent.wait_for("replied", 2)
    history = await temporal.get_workflow_handle(run.id).fetch_history()
    scheduled = [event.activity_task_scheduled_event_attributes for event in history.events]
    [reading] = [each for each in scheduled if each.activity_type.name.endswith("read-cut-off")]
    assert 0 < reading.heartbeat_timeout.seconds <= 15


@delegation
async def final(saga: Saga, how: str) -> None:
    if how == "below":
        await saga.delegate(final, "commit")
    elif how == "not adopted":
        await saga.delegate(final, "kept", adopt=False)
        await ask(saga, "guide")
    elif how == "kept":
        await do(saga, "paid")
    elif how == "commit":
        await do(saga, "paid")
        await saga.commit()
    else:
        await do(saga, "paid", undo=None, irreversible=True)


@delegation
async def after_final(saga: Saga, how: str) -> None:
    await saga.delegate(final, how)
    await ask(saga, "guide")


@pytest.mark.parametrize("how", ["commit", "irreversible", "below", "not adopted"])
async def test_a_reset_does_not_repeat_a_child_that_cannot_be_undone(fleet, agent, book, how):
    await fleet.serve(after_final, final)
    run = await fleet.start(after_final, how)
    await agent.wait_for("replied")
    agent.behaviour = Behaviour()
    await reset((await fleet.client()).temporal, run.id)
    outcome = await run.outcome()
    assert book.log == ["+paid"] and not agent.working
    assert outcome.state == "failed" and "cannot be undone" in outcome.error


async def test_a_cut_off_child_is_still_found_once_its_id_is_used_again(fleet, agent):
    run, temporal = await working(fleet, agent, deep=True)
    child = (await read_tree(temporal, run.id)).ledger.find("leg-2")
    await reset(temporal, run.id)
    await agent.wait_for("replied", 2)
    first, child.execution = child.execution, None  # As when the reset came just after its start.
    found = await eventually(lambda: read_child(temporal, child))
    assert found.execution.execution == first


@delegation
async def brief(saga: Saga) -> None:
    await do(saga, "slow", undo=None, timeout=1)


@delegation
async def mailing(saga: Saga) -> None:
    await do(saga, "card", undo_attempts=1)
    await do(saga, "mail")


async def test_word_of_a_cut_off_attempt_counts_though_it_comes_early(fleet, book, monkeypatch):
    book.hold("+slow")
    run = await fleet.start(brief)
    await book.reached("+slow")
    temporal = (await fleet.client()).temporal
    [key] = book.keys["+slow"]

    async def read_late(*arguments, read=resets.read_cut_off):
        word = [Report(key=key, unseen=True).plain()]  # As the attempt's worker sends it.
        await temporal.get_workflow_handle(run.id).signal(names.REPORTS, word)
        return await read(*arguments)

    monkeypatch.setattr(resets, "read_cut_off", read_late)
    await reset(temporal, run.id)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, effects(outcome.children[0])) == (False, {"slow": "unknown"})


@pytest.mark.parametrize("points", [["last"], ["first", "last"], ["last", "last"]], ids="-".join)
async def test_an_unclean_run_that_is_reset_to_its_last_task_gets_a_new_follow_up(
    fleet, book, points
):
    book.failing = {"+mail", "-card"}
    run = await fleet.start(mailing)
    temporal = (await fleet.client()).temporal
    began = "child_workflow_execution_started_event_attributes"
    for point in points:
        assert not (await run.outcome()).clean
        events = (await temporal.get_workflow_handle(run.id).fetch_history()).events
        last = [event for event in events if event.HasField(began)][-1]
        await reset(temporal, run.id, last.__eq__ if point == "last" else None)
    assert (await run.outcome()).state == "failed"
    book.failing = set()
    assert (await run.retry()).clean
    times = 1 + points.count("first")
    assert book.log == ["+card", "-mail"] * times + ["-card"] * times

    async def all_have_closed():
        query = f"WorkflowId STARTS_WITH '{names.follow_up_id(run.id, '')}'"
        closed = [bool(each.close_time) async for each in temporal.list_workflows(query)]
        return closed == [True] * (len(points) + 1)

    await eventually(all_have_closed)
