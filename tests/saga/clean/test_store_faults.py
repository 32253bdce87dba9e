"""A stop never depends on the store."""

import asyncio
import contextlib
import shutil

import pytest
from temporalio import activity

from countermand import Saga, Unavailable, delegation
from countermand.addons.resume import worker as resume_worker
from countermand.client.history.tree import read_run
from countermand.client.repairs import decisions
from countermand.client.rpc import describe
from countermand.model import limits, names
from countermand.testing import Behaviour
from tests.support import steps
from tests.support.fleet import effects, eventually, reset, shown, swept
from tests.support.steps import act, ask, do, revert

pytestmark = pytest.mark.heavy


@activity.defn
async def render(name: str) -> str:
    steps.current.log.append(f"+{name[:6]}")
    return "x" * 300_000


@delegation
async def bulky(saga: Saga) -> None:
    await do(saga, "card")
    await saga.step(render, "report", name="report", undo=revert)
    await saga.step(render, "upload" * 50_000, name="upload", undo=revert)
    await ask(saga, "task")


async def test_with_the_stores_files_lost_agents_stop_and_undos_run_or_are_reported(
    fleet, agent, book, tmp_path, monkeypatch
):
    monkeypatch.setattr(limits, "STORE_WAIT", 0)
    agent.behaviour = Behaviour(then="wait")
    async with fleet.serving(bulky):
        run = await fleet.start(bulky)
        await shown(run, lambda outcome: outcome.artifacts)
    shutil.rmtree(tmp_path / "store")
    await fleet.serve(bulky)

    assert (await run.cancel()).answer == "accepted"
    await agent.wait_for("canceled")
    shows = (await fleet.cli("show", run.id, "--json")).json
    assert shows["children"][0]["task_id"] == agent.task().id
    assert "stranded" in shows["warnings"][-1]

    await (await fleet.handle(run)).terminate()
    await swept(await fleet.client())
    outcome = await shown(run, lambda outcome: effects(outcome)["card"] == "undone")
    assert book.standing == {"upload"} and book.undos["report"].result is None
    assert (outcome.clean, effects(outcome)["upload"]) == (False, "undo-failed")
    assert "lost its input" in outcome.steps[2].detail


@delegation
async def carrying(saga: Saga, is_first: bool) -> None:
    if is_first:
        await saga.step(act, "upload" * 50_000, name="upload", undo=revert)
        await saga.continue_as_new(False)
    await do(saga, "card")
    await ask(saga, "task")


@delegation
async def above(saga: Saga) -> None:
    await saga.delegate(carrying, True, name="below")


@pytest.mark.parametrize("start", [(carrying, True), (above,)], ids=["run", "child"])
async def test_a_store_that_is_away_while_a_run_is_taken_over_leaves_nothing_to_a_person(
    fleet, agent, book, tmp_path, start
):
    agent.behaviour = Behaviour(then="wait")
    book.hold("-card")
    run = await fleet.start(*start)
    await shown(run, lambda outcome: outcome.artifacts)
    (tmp_path / "store").rename(tmp_path / "away")
    handle = await fleet.handle(run)
    await handle.terminate()
    client = await fleet.client()
    await swept(client)
    await agent.wait_for("canceled")
    id = names.follow_up_id(run.id, (await handle.describe()).run_id)

    async def the_history_was_read():
        follow_up = client.temporal.get_workflow_handle(id)
        events = (await follow_up.fetch_history()).events
        ended = sum(e.HasField("activity_task_completed_event_attributes") for e in events)
        pending = (await follow_up.describe()).raw_description.pending_activities
        return ended > 1 or any(activity.attempt > 1 for activity in pending)

    await eventually(the_history_was_read)
    shutil.copytree(tmp_path / "away", tmp_path / "store", dirs_exist_ok=True)
    book.release("-card")
    await shown(run, lambda outcome: outcome.clean)
    assert len(book.undos) == 2 and not book.standing


@delegation
async def uploading(saga: Saga) -> None:
    await do(saga, "card")
    await saga.step(act, "upload" * 50_000, name="upload", undo=revert)
    await ask(saga, "task")


@pytest.mark.parametrize("then", ["carries on", "is terminated"])
async def test_what_a_reset_cut_off_is_stopped_while_the_store_is_away(
    fleet, agent, book, tmp_path, then
):
    agent.behaviour = Behaviour(then="wait")
    async with fleet.serving(uploading):
        run = await fleet.start(uploading)
        await shown(run, lambda outcome: outcome.artifacts)
    client = await fleet.client()
    (tmp_path / "store").rename(tmp_path / "away")
    await reset(client.temporal, run.id)
    if then == "is terminated":
        await (await fleet.handle(run)).terminate()
    await fleet.serve(uploading)
    if then == "is terminated":
        await swept(client)

    await agent.wait_for("canceled")
    assert not book.undos
    shutil.copytree(tmp_path / "away", tmp_path / "store", dirs_exist_ok=True)
    await run.cancel()
    await shown(run, lambda outcome: outcome.clean)
    assert len(book.undos) == 2 and not book.standing and not agent.working


@delegation
async def reading(saga: Saga) -> None:
    await ask(saga, "task")


async def test_a_task_whose_first_event_cannot_be_stored_is_still_stopped(fleet, agent, tmp_path):
    large = {"chunks": 1, "chunk_size": 400_000}
    agent.behaviour = Behaviour(then="wait", reply="late", reply_delay=0.05, **large)
    agent.streaming = agent.listing = False
    (tmp_path / "store").write_text("not a folder")
    run = await fleet.start(reading)
    await shown(run, lambda outcome: outcome.children and outcome.children[0].task_id)
    await run.cancel()
    await agent.wait_for("canceled")
    (tmp_path / "store").unlink()
    outcome = await run.outcome()
    assert outcome.clean and outcome.children[0].task_id == agent.task().id


@delegation
async def answering(saga: Saga, size: int) -> str:
    for letter in "ab":
        saga.emit(letter, letter * 100_000)
    return "x" * size


async def test_a_result_that_cannot_be_read_is_never_taken_for_none(fleet, tmp_path):
    short, long = [await fleet.start(answering, size) for size in (1, 200_000)]
    await short.outcome(), await long.outcome()
    shutil.rmtree(tmp_path / "store")
    assert (await short.outcome()).result == "x"
    for read in (long.outcome, long.show):
        with pytest.raises(Unavailable, match="completed and is clean, but its result is lost"):
            await read()


@delegation
async def upload(saga: Saga) -> None:
    await saga.step(act, "upload" * 50_000, name="upload", undo=revert)


async def test_a_follow_up_that_has_lost_its_ledger_is_not_passed_over_in_silence(
    fleet, book, tmp_path, monkeypatch
):
    book.failing.add("-" + "upload" * 50_000)
    async with fleet.serving(upload):
        run = await fleet.start(upload)
        assert (await run.outcome()).clean
        before = set((tmp_path / "store").glob("??/*"))
        assert not (await run.undo()).clean
    files = {file: file.read_bytes() for file in set((tmp_path / "store").glob("??/*")) - before}
    for file in files:
        file.unlink()
    outcome = await run.show()
    assert not outcome.clean and "may be out of date" in outcome.warnings[-1]
    with pytest.raises(Unavailable, match="restore the store"):
        await asyncio.wait_for(run.retry(), 20)
    monkeypatch.setattr(limits, "STORE_WAIT", 0)
    with pytest.raises(Unavailable, match="restore the store"):
        await asyncio.wait_for(run.undo(), 20)

    for file, content in files.items():
        file.write_bytes(content)
    book.failing.clear()
    await fleet.serve(upload)
    outcome = await run.retry()
    assert (outcome.clean, outcome.warnings, effects(outcome)) == (True, None, {"upload": "undone"})


@delegation
async def upload_and_ask(saga: Saga) -> None:
    await upload.function(saga)
    await saga.ask("Go on?")


@pytest.mark.parametrize("is_for_good", [False, True])
async def test_a_resume_that_cannot_be_read_back_is_not_called_refused(
    fleet, book, tmp_path, monkeypatch, is_for_good
):
    async def give_and_lose_the_store(*order):
        is_given = await give(*order)
        await eventually(lambda: describe(temporal, f"{run.id}-resumed"))
        store.rename(aside)
        return is_given

    give, temporal = decisions._give, (await fleet.client()).temporal
    store, aside = tmp_path / "store", tmp_path / "aside"
    run = await fleet.start(upload_and_ask)
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel(keep=True)
    await run.outcome()
    with monkeypatch.context() as patch:
        patch.setattr(decisions, "_give", give_and_lose_the_store)
        patch.setattr(limits, "STORE_WAIT", 0 if is_for_good else 120)
        with pytest.raises(Unavailable, match="may have been resumed"):
            await run.resume()
    shutil.copytree(aside, store, dirs_exist_ok=True)
    assert (await run.resume()).id == f"{run.id}-resumed" and len(book.log) == 1


async def test_a_resumed_run_waits_for_a_store_that_is_away_as_it_starts(
    fleet, book, tmp_path, monkeypatch
):
    async def read_once_without_the_store(*run):
        monkeypatch.setattr(resume_worker, "read_run", read_run)
        store.rename(aside)
        try:
            return await read_run(*run)
        finally:
            shutil.copytree(aside, store, dirs_exist_ok=True)

    store, aside = tmp_path / "store", tmp_path / "aside"
    run = await fleet.start(upload_and_ask)
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel(keep=True)
    await run.outcome()
    monkeypatch.setattr(resume_worker, "read_run", read_once_without_the_store)
    with contextlib.suppress(Unavailable):  # Its own reading may meet the same outage.
        await run.resume()
    await eventually(aside.exists)
    new = (await fleet.client()).run(f"{run.id}-resumed")
    outcome = await shown(new, lambda outcome: outcome.questions or outcome.error)
    assert outcome.error is None and outcome.steps[0].reused and len(book.log) == 1
