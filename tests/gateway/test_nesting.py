"""One Countermand calling another, and several gateways in front of one."""

import asyncio

import pytest

from countermand.testing import Behaviour
from tests.gateway import delegations
from tests.gateway.harness import MODULE, message, ours, state
from tests.support.fleet import Fleet, shown, stops

pytestmark = pytest.mark.heavy


@pytest.fixture
async def outer(site, temporal, tmp_path):
    """Gives a second fleet, whose one agent is a delegation behind the first fleet's gateway."""

    async def make(name, **settings):
        (folder := tmp_path / "outer").mkdir()
        agents = {"agent": {"a2a": (await site.agent(name)).url, **settings}}
        return await site.stack.enter_async_context(Fleet(temporal, folder, agents))

    return make


@pytest.mark.rare
async def test_a_cancel_reaches_the_innermost_agents_with_its_reason_though_a_worker_dies(
    site, outer, agent
):
    agent.behaviour = Behaviour(then="wait")
    fleet = await outer("relay")
    worker = await fleet.spawn(MODULE)
    run = await fleet.start("spread", ["one", "two", "three"])
    await agent.wait_for("started", 2)
    worker.kill()
    await worker.wait()
    await run.cancel("user-left", note="closed the tab")
    await fleet.serve(delegations)

    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, agent.working) == ("canceled", True, [])
    assert sorted(task.message for task in agent.tasks) == ["one", "two"]
    reasons = [entry.detail["countermand"]["reason"] for entry in agent.entries("cancel")]
    assert {(each["code"], each["note"]) for each in reasons} == {("user-left", "closed the tab")}
    assert stops(outcome) == {"one": "confirmed", "two": "confirmed", "three": "not-started"}


@pytest.mark.parametrize("dialect", ["jsonrpc-0.3", "http+json"])
async def test_what_the_inner_one_left_behind_makes_the_outer_one_unclean(
    outer, agent, book, dialect
):
    agent.behaviour = Behaviour(then="wait", usd="0.10")
    book.failing.add("-hold")
    run = await (await outer("booking", dialect=dialect)).start(delegations.relay, "a room")
    await agent.wait_for("chunk", 3)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, agent.working) == ("canceled", False, [])
    assert "hold: undo-failed" in outcome.children[0].detail
    assert str(outcome.spend.usd) == "0.30"
    assert [(each.text, each.complete) for each in outcome.artifacts] == [
        ("chunk 1\nchunk 2\nchunk 3\n", False)
    ]


async def test_an_inner_agent_that_will_not_stop_is_never_reported_clean(site, outer, agent):
    agent.behaviour = Behaviour(then="wait", on_cancel="keep-working")
    run = await (await outer("relay")).start(delegations.relay, "work", grace=1)
    await agent.wait_for("started")
    await run.cancel()
    assert (await run.outcome()).clean is False
    [inner] = await site.caller("relay").lists(1, status="TASK_STATE_CANCELED")
    assert (ours(inner)["clean"], len(agent.working)) == (False, 1)
    outcome = await shown(run, lambda outcome: outcome.children[0].state == "canceled")
    assert outcome.clean is False and "helper: unconfirmed" in outcome.children[0].detail


async def test_spend_below_the_inner_one_counts_against_the_outer_budget(outer, agent):
    agent.behaviour = Behaviour(then="run", pace=0.1, usd="1")
    run = await (await outer("relay")).start(delegations.relay, "work", budget=5)
    outcome = await run.outcome()
    assert (outcome.reason.code, outcome.clean, agent.working) == ("budget-exceeded", True, [])
    assert agent.entries("cancel")[0].detail["countermand"]["reason"]["code"] == "budget-exceeded"
    assert outcome.spend.usd == len(agent.entries("chunk"))


async def test_questions_of_the_inner_one_are_answered_at_the_outer_one(outer):
    run = await (await outer("interview")).start(delegations.spread, ["hello"])
    for question, answer in (("Colour?", "red"), ("Sure? (yes / no)", "yes")):
        await shown(run, lambda o, asked=question: [q.text for q in o.questions] == [asked])
        await run.answer(answer)
    assert (await run.outcome()).artifacts[-1].parts[0].data == ["red", "yes"]


async def test_any_gateway_serves_any_task_and_a_watcher_that_leaves_cancels_nothing(
    site, agent, book
):
    agent.behaviour = Behaviour(then="wait")
    first = await site.agent("approval")
    await site.open(worker=False)
    second = site.caller("approval")
    async with first.stream("SendStreamingMessage", message=message("work")) as stream:
        id = (await anext(stream))["task"]["id"]
    await second.reads(id, "input_required")
    blocked = asyncio.create_task(second.send("yes", taskId=id))
    await agent.wait_for("chunk", 3)
    blocked.cancel()

    async with second.stream("SubscribeToTask", id=id) as stream:
        task = (await anext(stream))["task"]
        assert (state(task), ours(task)["canceling"], len(agent.working)) == ("working", False, 1)
        await first.cancel(id, reason="user-left")
        last = [event async for event in stream][-1]["statusUpdate"]
    assert (state(last), ours(last)["reason"]["code"]) == ("canceled", "user-left")
    assert not agent.working and book.log == ["+hold", "-hold"]
    one, other = [await caller.rpc("GetTask", id=id) for caller in (first, second)]
    assert one == other and one["artifacts"][0]["parts"] == [
        {"text": "chunk 1\nchunk 2\nchunk 3\n"}
    ]
