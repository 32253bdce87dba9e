"""Keep, undo and resume, where the work is an agent's task. Judged by the agent's own log."""

import sys

import pytest
from temporalio import activity

from countermand import Saga, Undo, delegation, send_undo
from countermand.ops.replay import ReplayCheck
from countermand.testing import Behaviour, SimulatedAgent
from tests.after_stop.script import asking
from tests.support.fleet import eventually, shown


@delegation
async def errand(saga: Saga) -> str:
    return (await saga.delegate("agent", "long", name="long")).task_id


async def cut_short(fleet, agent):
    agent.behaviour = Behaviour(then="wait")
    old = await fleet.start(errand)
    await shown(old, lambda outcome: outcome.children and outcome.children[0].task_id)
    await old.cancel()
    assert (await old.outcome()).clean
    return old


@pytest.mark.heavy
@pytest.mark.parametrize("dialect", ["jsonrpc-1.0", "http+json", "jsonrpc-0.3"])
async def test_the_look_up_of_a_lost_send_never_takes_the_old_task(fleet, dialect):
    async with SimulatedAgent(dialect=dialect) as agent:
        fleet.config["agents"]["agent"] = {"a2a": agent.url, "look_up_for": 600}
        old = await cut_short(fleet, agent)
        agent.behaviour = Behaviour(reply="dropped", listed_after=3600)
        new = await old.resume()
        if dialect == "jsonrpc-0.3":  # It cannot list tasks.
            outcome = await new.outcome()
            assert not outcome.clean and outcome.children[0].task_id is None
            return
        await agent.wait_for("started", 2)
        before = len(agent.entries("list"))
        await eventually(lambda: len(agent.entries("list")) >= before + 2)
        first, second = agent.tasks
        second.behaviour = Behaviour()
        assert (await new.outcome()).result == second.id
        assert first.context_id == second.context_id


async def test_a_replay_gives_a_task_its_old_context_again(fleet, agent):
    old = await cut_short(fleet, agent)
    agent.behaviour = Behaviour(reply="never", then="wait", listed_after=3600)
    new = await old.resume()
    await agent.wait_for("started", 2)
    client = await fleet.client()
    check = ReplayCheck([sys.modules[__name__]], client.config, client.temporal.namespace)
    replayed = await check.check(await (await fleet.handle(new)).fetch_history())
    assert check.ledger.find("long").call().context_id == agent.tasks[0].context_id
    assert replayed.problem is None


@activity.defn
async def release(undo: Undo) -> None:
    await send_undo(undo, "agent", {"do": "release"})


@delegation
async def reserve(saga: Saga, by_message: bool) -> None:
    await saga.delegate("agent", "book", undo={"do": "release"} if by_message else release)
    await saga.ask("Go on?")


@pytest.mark.heavy
@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize("by_message", [False, True])
async def test_a_later_undo_message_is_sent_once_and_paid_for(fleet, agent, by_message, is_resumed):
    agent.behaviour = Behaviour(chunks=1, usd="2")
    agent.when = {"book": Behaviour(chunks=1, usd="1")}
    await fleet.serve(sys.modules[__name__])
    run = await asking(await fleet.start(reserve, by_message))
    await run.cancel(keep=True)
    assert (await run.outcome()).spend.usd == 1 and len(agent.tasks) == 1
    if is_resumed:
        run = await asking(await run.resume())
        await run.cancel()
    for outcome in (await (run.outcome() if is_resumed else run.undo()), await run.show()):
        assert (outcome.clean, outcome.children[0].effect, outcome.spend.usd) == (True, "undone", 3)
    booked, released = agent.tasks
    assert not by_message or booked.context_id == released.context_id
