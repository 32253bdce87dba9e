"""gather, race and quorum, and the time limit on a child."""

import asyncio

import pytest

from countermand import ChildFailed, Saga, delegation
from countermand.testing import Behaviour
from tests.support.fleet import shown, stops
from tests.support.steps import act, ask, do, recall

WAIT = Behaviour(chunks=1, then="wait")


def reasons(agent):
    return {e.message: e.detail["countermand"]["reason"]["code"] for e in agent.entries("cancel")}


@delegation
async def fifty(saga: Saga) -> list[str]:
    replies = await saga.gather(*(ask(saga, f"t{n}") for n in range(50)), limit=10)
    return [reply.name for reply in replies]


async def test_only_the_live_members_are_told_and_the_rest_are_never_sent(fleet, agent):
    agent.behaviour = WAIT
    run = await fleet.start(fifty)
    await shown(run, lambda outcome: len(outcome.artifacts) == 10)
    await run.cancel()
    outcome = await run.outcome()
    assert len(agent.entries("send")) == len(agent.entries("canceled")) == 10
    assert list(stops(outcome).values()) == ["confirmed"] * 10 + ["not-started"] * 40
    events = (await (await fleet.handle(run)).fetch_history()).events
    scheduled = [e.activity_task_scheduled_event_attributes.activity_type.name for e in events]
    assert scheduled.count("countermand.stop") == 1


async def test_gather_keeps_its_limit_and_its_order(fleet, agent):
    agent.behaviour = lambda text: Behaviour(chunks=1, pace=0.05 * (int(text[1:]) % 3))
    assert (await (await fleet.start(fifty)).outcome()).result == [f"t{n}" for n in range(50)]
    live = most = 0
    for entry in agent.log:
        live += {"started": 1, "completed": -1}.get(entry.kind, 0)
        most = max(most, live)
    assert most <= 10


@delegation
async def abandoning(saga: Saga, how: str) -> str:
    match how:
        case "timeout":
            await ask(saga, "victim", timeout=3)
        case "wait_for":
            await asyncio.wait_for(ask(saga, "victim"), 3)
        case "deadline":
            await ask(saga, "victim")
        case "sibling":
            await saga.gather(ask(saga, "victim"), do(saga, "other"))
        case "race":
            await saga.race(ask(saga, "victim"), do(saga, "other"))
        case "stray":
            task = asyncio.create_task(ask(saga, "victim"))
            await do(saga, "other")
            assert not task.done()
    return "went on"


@pytest.mark.parametrize(
    ("how", "reason", "state"),
    [
        ("timeout", "deadline-exceeded", "failed"),
        ("wait_for", "superseded", "failed"),
        ("deadline", "deadline-exceeded", "canceled"),
        ("sibling", "dependency-failed", "failed"),
        ("race", "superseded", "completed"),
        ("stray", "superseded", "completed"),
    ],
)
async def test_an_abandoned_child_is_cancelled_remotely(fleet, agent, book, how, reason, state):
    agent.behaviour = WAIT
    book.hold("+other")
    book.failing |= {"+other"} if how == "sibling" else set()
    run = await fleet.start(abandoning, how, deadline=6 if how == "deadline" else None)
    await agent.wait_for("replied")
    book.release()
    outcome = await run.outcome()
    assert reasons(agent) == {"victim": reason} and not agent.working
    assert (outcome.state, outcome.clean, stops(outcome)) == (state, True, {"victim": "confirmed"})


@delegation
async def racing(saga: Saga) -> str:
    winner = await saga.race(*(ask(saga, name, undo=recall) for name in "abc"))
    await saga.step(act, "next")
    return winner.name


async def test_losers_are_undone_before_the_race_returns(fleet, agent, book):
    agent.when = {"a": Behaviour(then="fail"), "b": WAIT, "c": WAIT}
    run = await fleet.start(racing)
    await asyncio.gather(book.reached("-a"), agent.wait_for("replied", 3))
    agent.release("c")
    outcome = await run.outcome()
    assert book.log == ["-a", "-b", "+next"] and reasons(agent) == {"b": "superseded"}
    assert (outcome.result, outcome.clean) == ("c", True)


async def test_a_tie_has_one_winner_and_the_others_are_undone(fleet, agent, book):
    agent.behaviour = Behaviour(chunks=1, then="wait", on_cancel="complete")
    run = await fleet.start(racing)
    await agent.wait_for("chunk", 3)
    agent.release()
    winner = (await run.outcome()).result
    assert len(agent.entries("completed")) == 3
    assert sorted(book.log) == ["+next", *(f"-{name}" for name in "abc" if name != winner)]


@delegation
async def voting(saga: Saga) -> object:
    try:
        votes = await saga.quorum(2, *(ask(saga, name, undo=recall) for name in "abc"))
    except ChildFailed as failure:
        return failure.name
    return {name: reply.text for name, reply in votes.items()}


async def test_a_quorum_gives_its_winners_by_name(fleet, agent, book):
    agent.behaviour = WAIT
    run = await fleet.start(voting)
    await agent.wait_for("replied", 3)
    agent.release("a")
    agent.release("c")
    assert (await run.outcome()).result == {"a": "chunk 1\n", "c": "chunk 1\n"}
    assert book.log == ["-b"] and not agent.working


async def test_a_quorum_that_cannot_be_met_undoes_all_and_raises(fleet, agent, book):
    agent.when = {"a": Behaviour(), "b": Behaviour(then="fail"), "c": Behaviour(then="fail")}
    outcome = await (await fleet.start(voting)).outcome()
    assert outcome.result in ("b", "c") and sorted(book.log) == ["-a", "-b", "-c"]


@delegation
async def committer(saga: Saga) -> None:
    await saga.commit()


@delegation
async def contending(saga: Saga, how: str) -> None:
    async def mail(saga: Saga) -> None:
        await saga.step(act, "mail", irreversible=True)

    await saga.race(saga.branch(mail) if how == "irreversible" else saga.delegate(committer))


@pytest.mark.parametrize("how", ["irreversible", "commit"])
async def test_a_contender_cannot_do_what_cannot_be_undone(fleet, book, how):
    outcome = await (await fleet.start(contending, how)).outcome()
    assert "race or a quorum" in outcome.error and book.begun == []


@delegation
async def idle(saga: Saga) -> list[str]:
    return await saga.gather()


async def test_a_gather_of_nothing_gives_nothing(fleet):
    assert (await (await fleet.start(idle)).outcome()).result == []
