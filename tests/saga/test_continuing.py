"""A run that continues as new is still one run, and owes all that it owed."""

import asyncio
import shutil
from functools import partial

import pytest
from temporalio import workflow

import countermand
from countermand import Saga, UsageError, delegation
from countermand.model import limits
from countermand.worker.serve import running
from tests.support.fleet import effects, eventually, reset, shown, swept
from tests.support.steps import act, ask, do, recall, revert

pytestmark = pytest.mark.heavy

ALL = ["+0", "+1", "+2", "-2", "-1", "-0"]


@delegation
async def rounds(saga: Saga, left: list[int]) -> str:
    await saga.step(act, str(left[0]), undo=revert)
    saga.spend(usd=1)
    saga.emit("round", left[0])
    if left[1:]:
        await saga.continue_as_new(left[1:])
    return await saga.ask("Go on?")


async def asking(run):
    await shown(run, lambda outcome: outcome.questions)
    return run


async def executions(fleet, run):
    temporal = (await fleet.client()).temporal
    return [each async for each in temporal.list_workflows(f"WorkflowId = '{run.id}'")]


async def test_a_cancel_undoes_the_steps_of_every_history(fleet, book):
    run = await fleet.start(rounds, [0, 1, 2], labels={"loop": fleet.queue})
    waiting, client = asyncio.ensure_future(run.outcome()), await fleet.client()
    await asking(run)
    assert (await client.start(rounds, [0, 1, 2], id=run.id)).id == run.id

    async def all_are_listed():
        return len(await executions(fleet, run)) == 3

    await eventually(all_are_listed)
    assert await client.sweep() == []
    assert [each.id for each in await client.runs(labels={"loop": fleet.queue})] == [run.id]
    await run.cancel(by="ann")
    outcome = await waiting
    assert book.log == ALL and (outcome.state, outcome.clean) == ("canceled", True)
    assert effects(outcome) == {"act": "undone", "act-2": "undone", "act-3": "undone"}
    assert outcome.spend.usd == 3 and [a.parts[0].data for a in outcome.artifacts] == [0, 1, 2]
    said = [line.what for line in (await run.audit()).lines]
    assert said[:3] == ["started", "continued", "continued"]


async def test_a_watcher_follows_it_and_can_resume_at_any_event(fleet, book):
    run = await fleet.start(rounds, [0, 1, 2])
    events = []
    async for event in run.events():
        events.append(event)
        if event.type == "question":
            await run.answer("done")
    assert events[-1].outcome.result == "done"
    assert [e.source for e in events if e.effect == "kept"] == ["act", "act-2", "act-3"]
    for index in range(0, len(events), 3):
        assert [each async for each in run.events(events[index].offset)] == events[index + 1 :]


@delegation
async def for_ever(saga: Saga, number: int) -> None:
    await saga.step(act, str(number), undo=revert)
    await saga.continue_as_new(number + 1)


@pytest.mark.parametrize("door", ["client", "temporal", "signal", "label"])
async def test_no_cancel_is_lost_between_two_histories(fleet, book, door):
    await fleet.serve(for_ever)
    client, labels = await fleet.client(), {"loop": fleet.queue}
    runs = [await fleet.start(for_ever, n * 10_000, labels=labels) for n in range(4)]
    await book.reached(*(f"+{n * 10_000 + 2}" for n in range(4)))
    if door == "label":
        await client.cancel_all(labels=labels)
    for run in runs if door != "label" else ():
        handle = await fleet.handle(run)
        doors = {"client": run.cancel, "temporal": handle.cancel}
        await (doors[door]() if door in doors else handle.signal("cancel"))
    for run in runs:
        outcome = await run.outcome()
        assert (outcome.state, outcome.clean) == ("canceled", True)
    assert not book.standing


async def test_the_deadline_counts_from_the_first_start(fleet, book):
    outcome = await (await fleet.start(for_ever, 0, deadline=1.5)).outcome()
    assert outcome.reason.code == "deadline-exceeded" and outcome.clean and not book.standing


async def test_past_the_limit_on_entries_it_winds_down(fleet, book, monkeypatch):
    monkeypatch.setattr(limits, "CARRIED", 3)
    outcome = await (await fleet.start(for_ever, 0)).outcome()
    assert outcome.reason.code == "limit-exceeded" and book.log == ALL


@delegation
async def parent(saga: Saga) -> None:
    await saga.delegate(rounds, [0, 1, 2], adopt=True)
    await saga.ask("And now?")


@pytest.mark.parametrize("completes", [False, True])
async def test_a_child_may_continue(fleet, book, completes):
    await fleet.serve(parent, rounds)
    run = await fleet.start(parent)
    async for event in run.events():
        if event.type == "question":
            is_childs = event.text == "Go on?"
            await (run.answer("yes") if completes and is_childs else run.cancel())
    assert event.outcome.clean and book.log == ALL


@delegation
async def moved(saga: Saga, is_first: bool) -> None:
    if is_first:
        await saga.step(act, "card" * 50_000, undo=revert, name="card")
        await saga.ask("Go on?")
        await saga.continue_as_new(False)
    await ask(saga, "room", undo=recall)
    await saga.ask("And now?")


@delegation
async def hasty(saga: Saga) -> None:
    started = asyncio.ensure_future(do(saga, "card"))
    await workflow.sleep(0.01)
    try:
        await saga.continue_as_new()
    except UsageError as error:
        saga.emit("refusal", str(error))
    await started


async def test_it_is_refused_while_work_is_under_way(fleet, book):
    book.hold("+card")
    run = await fleet.start(hasty)
    outcome = await shown(run, lambda outcome: outcome.artifacts)
    assert "card has not" in outcome.artifacts[0].text
    book.release()
    assert (await run.outcome()).state == "completed"


@pytest.mark.parametrize("is_terminated", [False, True])
async def test_undos_that_outgrow_a_history_go_on_in_the_next(
    fleet, book, monkeypatch, is_terminated
):
    run = await asking(await fleet.start(rounds, [0, 1, 2]))
    monkeypatch.setattr(limits, "LAST_EVENTS", 1)
    if is_terminated:
        await (await fleet.handle(run)).terminate()
        await swept(await fleet.client())
    else:
        await run.cancel()
    outcome = await shown(run, lambda outcome: outcome.clean)
    assert book.log == ALL and outcome.state == ("failed" if is_terminated else "canceled")
    assert [line.what for line in (await run.audit()).lines].count("continued") == 4


async def test_a_reset_to_an_earlier_history_undoes_the_later_ones(fleet, book):
    run = await asking(await fleet.start(rounds, [0, 1, 2]))
    first = (await (await fleet.handle(run)).describe()).raw_info.first_run_id

    async def all_are_listed():
        return len(await executions(fleet, run)) == 3

    await eventually(all_are_listed)
    await reset((await fleet.client()).temporal, run.id, execution=first)
    await eventually(lambda: book.log == [*ALL, "+0", "+1", "+2"])
    await run.cancel()
    assert (await run.outcome()).clean and book.log == ALL * 2


async def test_with_its_carried_ledger_lost_a_run_is_not_clean(fleet, book, agent, monkeypatch):
    monkeypatch.setattr(limits, "STORE_WAIT", 0.5)
    run = await asking(await fleet.start(moved, True))
    await run.answer("yes")
    await shown(run, lambda outcome: [q for q in outcome.questions if q.text == "And now?"])
    await (await fleet.handle(run)).terminate()
    shutil.rmtree(fleet.folder / "store")
    await swept(await fleet.client())
    outcome = await shown(run, lambda outcome: outcome.children[0].effect == "undone")
    assert outcome.clean is False and "lost-ledger" in effects(outcome)


@pytest.mark.parametrize("end", ["cancel", "terminate"])
async def test_a_history_that_no_worker_has_seen_yet_already_owes_the_undos(
    fleet, book, monkeypatch, end
):
    go_on, client = workflow.continue_as_new, await fleet.client()
    unserved = f"{fleet.queue}-later"
    monkeypatch.setattr(workflow, "continue_as_new", partial(go_on, task_queue=unserved))
    run = await fleet.start(rounds, [0, 1])
    handle = await fleet.handle(run)

    async def has_moved():
        return (await handle.describe()).task_queue == unserved

    await eventually(has_moved)
    await (handle.signal("cancel") if end == "cancel" else handle.terminate())
    assert list(effects(await run.show())) == ["act"]
    later = await countermand.connect(client.temporal, task_queue=unserved, config=client.config)
    async with running(later, [rounds]):
        await (swept(later) if end == "terminate" else run.outcome())
        await shown(run, lambda outcome: outcome.clean)
    assert book.log == ["+0", "-0"]
