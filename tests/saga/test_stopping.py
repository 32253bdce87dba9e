"""Children are told, read back, and reported as no more stopped than they were seen to be."""

import pytest

from countermand import Saga, delegation
from countermand.testing import Behaviour, SimulatedAgent
from tests.support.fleet import effects, shown, stops
from tests.support.steps import ask, do, recall

pytestmark = pytest.mark.heavy


@delegation
async def booking(saga: Saga, on_cancel: str = "cancel") -> str:
    await do(saga, "hold")
    undo = None if on_cancel == "detach" else recall
    return (await ask(saga, "seat", undo=undo, on_cancel=on_cancel)).text


async def named(run):
    await shown(run, lambda outcome: outcome.children and outcome.children[0].task_id)


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("dialect", ["jsonrpc-1.0", "jsonrpc-0.3"])
async def test_a_cancel_keeps_partial_output(fleet, book, monkeypatch, dialect, streaming):
    monkeypatch.setenv("AGENT_TOKEN", "s3cret")
    options = {"dialect": dialect, "streaming": streaming, "token": "s3cret"}
    async with SimulatedAgent(Behaviour(chunks=2, then="wait"), **options) as agent:
        fleet.config["agents"]["agent"] = {"a2a": agent.url, "token_env": "AGENT_TOKEN"}
        run = await fleet.start(booking)
        await agent.wait_for("chunk", 2)
        await run.cancel()
        outcome = await run.outcome()
        assert len(agent.entries("canceled")) == 1 and not agent.working
    assert (outcome.clean, stops(outcome)) == (True, {"seat": "confirmed"})
    assert [(a.complete, a.text) for a in outcome.artifacts] == [(False, "chunk 1\nchunk 2\n")]
    reply = book.undos["seat"].result
    assert (reply.task_id, reply.complete) == (agent.tasks[0].id, False)


async def test_a_direct_message_is_a_reply(fleet, agent, book):
    agent.behaviour = Behaviour(chunks=["at once"], then="message")
    assert (await (await fleet.start(booking)).outcome()).result == "at once"


async def test_a_task_whose_id_comes_late_is_cancelled(fleet, agent, book):
    agent.behaviour, agent.listing = Behaviour(reply="late", reply_delay=600, then="wait"), False
    run = await fleet.start(booking)
    await agent.wait_for("started")
    await run.cancel()
    await shown(run, lambda outcome: outcome.state == "canceling")
    assert agent.working and book.log == ["+hold"]
    agent.reply_now()
    outcome = await run.outcome()
    assert len(agent.tasks) == 1 and not agent.working
    assert (outcome.clean, stops(outcome)) == (True, {"seat": "confirmed"})
    assert book.log == ["+hold", "-seat", "-hold"]


async def test_a_send_with_no_reply_is_unconfirmed_until_the_reply_comes(fleet, agent, book):
    agent.behaviour, agent.listing = Behaviour(reply="late", reply_delay=600, then="wait"), False
    run = await fleet.start(booking, grace=1)
    await agent.wait_for("started")
    await run.cancel()
    outcome = await run.outcome()
    assert len(agent.entries("send")) == 1 and agent.working
    assert (outcome.state, outcome.clean) == ("canceled", False)
    assert stops(outcome) == {"seat": "unconfirmed"}
    assert "send lost" in outcome.children[0].detail
    assert book.log == ["+hold", "-hold"]

    agent.reply_now()
    await shown(run, lambda outcome: outcome.clean)
    assert not agent.working and book.log == ["+hold", "-hold", "-seat"]


async def test_a_late_reply_that_ends_the_task_reaches_the_follow_up(fleet, agent, book):
    agent.behaviour, agent.listing = Behaviour(reply="late", reply_delay=600, chunks=0), False
    run = await fleet.start(booking, grace=1)
    await agent.wait_for("started")
    await run.cancel()
    assert not (await run.outcome()).clean
    agent.reply_now()
    await shown(run, lambda outcome: outcome.clean)
    assert book.log == ["+hold", "-hold", "-seat"]


async def test_a_task_that_says_canceled_and_works_on_is_not_clean(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait", on_cancel="keep-working")
    run = await fleet.start(booking, grace=3)
    await named(run)
    done = await fleet.cli("cancel", run.id, "--wait", "--json")
    await agent.wait_for("cancel", 2)
    assert agent.entries("get") and agent.working
    assert (done.code, done.json["state"], done.json["clean"]) == (3, "canceled", False)
    [child] = done.json["children"]
    assert (child["stop"], child["clean"], child["effect"]) == ("unconfirmed", False, "undo-held")
    assert "still working" in child["detail"]
    assert book.log == ["+hold", "-hold"]


async def test_a_child_that_completes_despite_the_cancel_is_kept_and_undone(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait", on_cancel="complete")
    run = await fleet.start(booking)
    await agent.wait_for("chunk", 3)
    await run.cancel()
    outcome = await run.outcome()
    assert agent.entries("completed") and book.log == ["+hold", "-seat", "-hold"]
    assert (outcome.state, outcome.clean, stops(outcome)) == (
        "canceled",
        True,
        {"seat": "finished"},
    )
    assert outcome.artifacts[0].complete and book.undos["seat"].result.complete


async def test_a_child_that_may_finish_is_awaited_and_never_told(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    run = await fleet.start(booking, "finish")
    await named(run)
    await run.cancel()
    await shown(run, lambda outcome: outcome.state == "canceling")
    agent.release()
    outcome = await run.outcome()
    assert not agent.entries("cancel") and book.log == ["+hold", "-seat", "-hold"]
    assert (outcome.clean, stops(outcome)) == (True, {"seat": "finished"})


async def test_a_child_that_finishes_after_the_grace_is_only_watched(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    run = await fleet.start(booking, "finish", grace=1)
    await named(run)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, stops(outcome)) == (False, {"seat": "unconfirmed"})
    agent.release()
    assert stops(await shown(run, lambda outcome: outcome.clean)) == {"seat": "finished"}
    assert not agent.entries("cancel") and book.log == ["+hold", "-hold", "-seat"]


async def test_a_detached_child_is_left_running_and_declared(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    run = await fleet.start(booking, "detach")
    await named(run)
    await run.cancel()
    outcome = await run.outcome()
    assert agent.working and not agent.entries("cancel")
    assert (outcome.clean, stops(outcome)) == (True, {"seat": "detached"})
    assert effects(outcome) == {"hold": "undone"}


@delegation
async def pair(saga: Saga) -> None:
    await saga.gather(ask(saga, "deaf"), ask(saga, "prompt"))


async def test_a_silent_child_delays_no_other_stop(fleet, agent):
    agent.behaviour = Behaviour(then="wait")
    agent.when = {"deaf": Behaviour(then="wait", on_cancel="silence")}
    run = await fleet.start(pair, grace=600)
    await agent.wait_for("replied", 2)
    await run.cancel()
    so_far = await shown(run, lambda outcome: stops(outcome)["prompt"] == "confirmed")
    assert so_far.state == "canceling" and [task.message for task in agent.working] == ["deaf"]
    agent.release()
    assert stops(await run.outcome())["deaf"] == "finished"
