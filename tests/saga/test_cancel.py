"""Every door leads to the same wind-down, and the token stays set."""

import asyncio
import contextlib
import random

import pytest
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError

from countermand import Saga, delegation
from countermand.testing import Behaviour
from tests.support.fleet import effects, eventually, shown, stops
from tests.support.steps import act, ask, do, recall


@delegation
async def job(saga: Saga) -> str:
    await do(saga, "first")
    await do(saga, "second")
    await saga.gather(ask(saga, "quick"), ask(saga, "slow-a"), ask(saga, "slow-b"))
    await do(saga, "last")
    return "done"


async def under_way(fleet, agent, **options):
    agent.when = {"slow": Behaviour(chunks=2, then="wait")}
    run = await fleet.start(job, **options)
    await shown(run, lambda o: len(o.artifacts) == 3 and o.children[0].state == "completed")
    return run


@pytest.mark.parametrize("door", ["client", "cli", "signal", "temporal"])
async def test_every_door_gives_the_same_cleanup(fleet, agent, book, door):
    run = await under_way(fleet, agent)
    handle = await fleet.handle(run)
    if door == "client":
        assert (await run.cancel(by="shop", note="left")).answer == "accepted"
    elif door == "cli":
        done = await fleet.cli("cancel", run.id, "--by", "shop", "--note", "left", "--json")
        assert (done.code, done.json) == (0, {"answer": "accepted"})
    elif door == "signal":
        await handle.signal("cancel", {"code": "client-requested", "by": "shop", "note": "left"})
    else:
        await handle.cancel(reason="left")
    outcome = await run.outcome()

    assert book.log == ["+first", "+second", "-second", "-first"]
    assert sorted(entry.message for entry in agent.entries("canceled")) == ["slow-a", "slow-b"]
    assert not agent.working
    for cancel in agent.entries("cancel"):
        assert cancel.detail["countermand"]["reason"]["note"] == "left"
    assert (outcome.state, outcome.clean) == ("canceled", True)
    assert (outcome.reason.code, outcome.reason.note) == ("client-requested", "left")
    assert outcome.reason.by == (None if door == "temporal" else "shop")
    assert effects(outcome) == {"first": "undone", "second": "undone"}
    assert stops(outcome) == {"quick": None, "slow-a": "confirmed", "slow-b": "confirmed"}
    assert [(a.source, a.complete, a.text) for a in outcome.artifacts] == [
        ("quick", True, "chunk 1\nchunk 2\nchunk 3\n"),
        ("slow-a", False, "chunk 1\nchunk 2\n"),
        ("slow-b", False, "chunk 1\nchunk 2\n"),
    ]
    assert (await handle.describe()).status == WorkflowExecutionStatus.CANCELED


@delegation
async def doomed(saga: Saga, code: str) -> None:
    async def trouble(saga: Saga) -> None:
        await saga.ask("Ready?")
        if code == "budget-exceeded":
            saga.spend(usd=2)
        if code == "declined":
            await saga.approve("Go on?", timeout="1h")
        if code == "deadline-exceeded":
            await saga.approve("Go on?", timeout=0.01)
        if code == "dependency-failed":
            raise RuntimeError("a bug")
        await saga.ask("Wait?", name="wait")

    await do(saga, "first")
    await do(saga, "second")
    await saga.gather(ask(saga, "task", undo=recall), saga.branch(trouble))


@pytest.mark.parametrize(
    "code", ["budget-exceeded", "declined", "deadline-exceeded", "dependency-failed", "superseded"]
)
async def test_every_reason_takes_the_same_path(fleet, agent, book, code):
    agent.behaviour = Behaviour(then="wait")
    run = await fleet.start(doomed, code, budget=1, supersede=fleet.queue)
    await shown(run, lambda outcome: outcome.artifacts and outcome.questions)
    await run.answer("yes")
    if code == "declined":
        await shown(run, lambda outcome: outcome.questions)
        await run.answer("no")
    if code == "superseded":
        book.hold("+first")
        await fleet.start(doomed, code, supersede=fleet.queue)
    outcome = await run.outcome()
    assert book.log == ["+first", "+second", "-task", "-second", "-first"] and not agent.working
    told = agent.entries("cancel")[0].detail["countermand"]["reason"]["code"]
    assert {told, outcome.reason.code, *(undo.reason.code for undo in book.undos.values())} == {
        code
    }
    assert outcome.clean and (outcome.state == "failed") == (code == "dependency-failed")


@pytest.mark.parametrize("arguments", [[], ["stop it"], [7], [{"code": ["x"]}], [None, "more"]])
async def test_a_malformed_cancel_signal_still_cancels(fleet, agent, book, arguments):
    run = await under_way(fleet, agent)
    await (await fleet.handle(run)).signal("cancel", args=arguments)
    assert (await run.outcome()).state == "canceled"
    assert not agent.working


async def test_the_first_reason_wins_and_repeats_change_nothing(fleet, agent, book):
    book.hold("-second")
    run = await under_way(fleet, agent)
    assert (await run.cancel("first")).answer == "accepted"
    assert (await run.cancel("second")).answer == "already-canceling"
    await book.reached("-second")
    await (await fleet.handle(run)).cancel(reason="third")
    book.release()
    assert (await run.outcome()).reason.code == "first"
    assert (await run.cancel("fourth")).answer == "already-canceling"
    assert book.begun == ["+first", "+second", "-second", "-first"]


async def test_a_cancel_is_durable_with_no_worker_up(fleet, agent, book):
    run = await fleet.start("job")
    assert (await run.cancel(by="shop")).answer == "accepted"
    assert (await run.cancel()).answer == "already-canceling"
    await fleet.serve(job)
    outcome = await run.outcome()
    assert (outcome.state, outcome.reason.by) == ("canceled", "shop")
    assert book.begun == [] and agent.tasks == []


@delegation
async def stubborn(saga: Saga) -> None:
    for number in range(1000):
        with contextlib.suppress(asyncio.CancelledError):
            await do(saga, f"step{number}")


async def test_code_that_swallows_the_cancel_starts_no_further_step(fleet, book):
    book.hold("+step2")
    run = await fleet.start(stubborn)
    await book.reached("+step2")
    await run.cancel()
    await shown(run, lambda outcome: outcome.state == "canceling")
    book.release()
    outcome = await run.outcome()
    assert book.begun == ["+step0", "+step1", "+step2", "-step2", "-step1", "-step0"]
    assert book.undos["step2"].result == "STEP2"
    assert (outcome.state, outcome.clean) == ("canceled", True)


@delegation
async def loop(saga: Saga, prefix: str) -> str:
    for number in range(4):
        with contextlib.suppress(asyncio.CancelledError):
            await do(saga, f"{prefix}.{number}")
    return prefix


async def test_a_cancel_at_any_moment_undoes_all_or_nothing(fleet, book):
    chance = random.Random(7)
    await fleet.serve(loop)

    async def trial(prefix, step, pause):
        run = await fleet.start("loop", prefix)
        await book.reached(f"+{prefix}.{step}")
        await asyncio.sleep(pause)
        receipt, outcome = await run.cancel(), await run.outcome()
        log = [line for line in book.log if line[1:].startswith(f"{prefix}.")]
        done = [line[1:] for line in log if line[0] == "+"]
        undone = [line[1:] for line in log if line[0] == "-"]
        assert outcome.clean
        if outcome.state == "completed":
            assert (len(done), undone, outcome.result) == (4, [], prefix)
        else:
            assert (outcome.state, receipt.answer) == ("canceled", "accepted")
            assert undone == sorted(undone, reverse=True) and set(done) <= set(undone)
            assert log == sorted(log, key=lambda line: line[0] == "-"), "a step followed an undo"

    for batch in range(4):
        await asyncio.gather(*(trial(f"r{batch}{n}", n, chance.random() * 0.1) for n in range(4)))


async def test_a_cancel_after_the_finish_is_too_late_and_undoes_nothing(fleet, agent, book):
    run = await fleet.start(job)
    assert (await run.outcome()).result == "done"
    assert (await run.cancel()).answer == "too-late"
    assert (await fleet.cli("cancel", run.id, "--wait")).code == 4
    assert book.log == ["+first", "+second", "+last"]
    assert await (await fleet.handle(run)).result() == "done"


async def test_a_cancel_during_the_last_step_undoes_everything(fleet, agent, book):
    book.hold("+last")
    run = await fleet.start(job)
    await book.reached("+last")
    await run.cancel()
    book.release()
    outcome = await run.outcome()
    assert (outcome.state, outcome.result) == ("canceled", None)
    assert book.log[3:] == ["-last", "-second", "-first"]


@delegation
async def side_by_side(saga: Saga) -> None:
    await saga.gather(do(saga, "step"), ask(saga, "task", undo=recall))


async def test_children_are_told_without_waiting_for_a_step_but_undos_wait(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    book.hold("+step")
    run = await fleet.start(side_by_side)
    await asyncio.gather(book.reached("+step"), agent.wait_for("replied"))
    await run.cancel()
    await shown(run, lambda outcome: stops(outcome) == {"task": "confirmed"})
    assert book.begun == ["+step"]
    book.release()
    assert (await run.outcome()).clean
    assert book.log == ["+step", "-task", "-step"]


@delegation
async def hog(saga: Saga) -> None:
    await saga.gather(ask(saga, "task"), saga.step(act, "hog"))


async def test_a_stop_needs_no_free_work_slot(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    book.hold("+hog")
    await fleet.serve(hog, max_concurrent_activities=1)
    run = await fleet.start("hog")
    await asyncio.gather(book.reached("+hog"), agent.wait_for("replied"))
    await run.cancel()
    await eventually(lambda: not agent.working)
    assert book.log == []
    book.release()
    assert (await run.outcome()).clean


@delegation
async def polling(saga: Saga) -> None:
    try:
        saga.progress("polling")
        await do(saga, "begin")
        while True:
            await asyncio.sleep(3600)
            saga.checkpoint()
    finally:
        saga.emit("notes", {"cancelling": saga.cancelling})


async def test_a_sleeping_delegation_is_woken_and_can_still_emit(fleet, book):
    run = await fleet.start(polling)
    await shown(run, lambda outcome: effects(outcome) == {"begin": "kept"})
    await run.cancel()
    [notes] = (await run.outcome()).artifacts
    assert (notes.name, notes.parts[0].data) == ("notes", {"cancelling": True})
    with pytest.raises(WorkflowFailureError):
        await (await fleet.handle(run)).result()
