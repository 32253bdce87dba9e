"""A stop never depends on the store."""

import shutil

from temporalio import activity

from countermand import Saga, delegation
from countermand.testing import Behaviour
from tests.support import steps
from tests.support.fleet import effects, eventually, shown
from tests.support.steps import ask, do, revert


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
    fleet, agent, book, tmp_path
):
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
    await eventually((await fleet.client()).sweep)
    outcome = await shown(run, lambda outcome: effects(outcome)["card"] == "undone")
    assert book.standing == {"upload"} and book.undos["report"].result is None
    assert (outcome.clean, effects(outcome)["upload"]) == (False, "undo-failed")
    assert "lost its input" in outcome.steps[2].detail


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
