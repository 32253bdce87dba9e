"""A send whose fate is unknown is looked up or reported, and never repeated."""

from contextlib import AsyncExitStack

import pytest

from countermand.testing.a2a import Behaviour, SimulatedAgent
from tests.agents.a2a.delegations import doomed, errand, text_of
from tests.agents.a2a.driver import Worker, new_call, pair
from tests.support.fleet import shown, stops


@pytest.mark.heavy
async def test_a_killed_workers_send_is_found_or_reported_and_never_silently_repeated(fleet, book):
    unlisted = Behaviour(reply="never", then="wait", listed_after=3600)
    async with AsyncExitStack() as stack:
        agents = {
            name: await stack.enter_async_context(SimulatedAgent(unlisted, dialect=dialect))
            for name, dialect in [
                ("found", "jsonrpc-1.0"),
                ("cancelled", "http+json"),
                ("unknown", "jsonrpc-0.3"),
                ("resent", "jsonrpc-0.3"),
            ]
        }
        settings = {"resent": {"lost_send": "resend"}, "found": {"look_up_for": 600}}
        async with doomed(fleet, settings, **agents) as runs:
            for agent in agents.values():
                await agent.wait_for("started")
        for agent in agents.values():
            agent.task().behaviour = agent.behaviour = Behaviour()
        await runs["cancelled"].cancel()
        await fleet.serve(errand)

        outcome = await shown(runs["cancelled"], lambda outcome: outcome.clean)
        task = agents["cancelled"].task()
        assert (task.state, task.working) == ("canceled", False)
        assert (outcome.children[0].task_id, text_of(outcome)) == (task.id, task.output)
        assert "-cancelled" in book.log

        await shown(runs["found"], lambda outcome: outcome.children[0].task_id)
        agents["found"].release()
        outcome = await runs["found"].outcome()
        assert (outcome.clean, outcome.result) == (True, [agents["found"].task().output])

        outcome = await runs["unknown"].outcome()
        assert (outcome.state, outcome.clean) == ("failed", False)
        assert stops(outcome) == {"unknown": "unconfirmed"}
        assert outcome.children[0].detail.startswith("send lost")
        assert agents["unknown"].working and "-unknown" not in book.log

        outcome = await runs["resent"].outcome()
        assert (outcome.state, outcome.clean) == ("completed", False)
        first, second = agents["resent"].tasks
        assert first.messages[0].id == second.messages[0].id
    sends = {name: len(agent.entries("send")) for name, agent in agents.items()}
    assert sends == {"found": 1, "cancelled": 1, "unknown": 1, "resent": 2}


@pytest.mark.parametrize("dialect", ["jsonrpc-1.0", "http+json"])
@pytest.mark.parametrize("reply", ["dropped", "internal-error"])
async def test_a_task_whose_reply_was_lost_is_found_though_the_listing_lags(reply, dialect):
    async with pair(Behaviour(reply=reply, listed_after=0.2), dialect=dialect) as (agent, worker):
        heard = await worker.start()
    assert (heard.last.state, heard.last.task_id) == ("completed", agent.task().id)
    assert heard.text == agent.task().output


async def test_a_task_whose_reply_never_comes_is_found_meanwhile():
    async with pair(Behaviour(reply="never")) as (agent, worker):
        heard = await worker.start()
    assert (heard.last.state, heard.text) == ("completed", agent.task().output)


@pytest.mark.parametrize("options", [{"listing": False}, {"dialect": "jsonrpc-0.3"}], ids=str)
async def test_a_lost_send_that_cannot_be_looked_up_is_reported(options):
    async with pair(Behaviour(reply="dropped", then="wait"), **options) as (agent, worker):
        heard = await worker.start()
        stopped = await worker.stop(heard.next_call())
    assert heard.last.fault.startswith("send lost")
    assert stopped.last.obstacle.startswith("send lost")
    assert stopped.latest("state") is None
    assert len(agent.entries("send")) == 1


@pytest.mark.parametrize("lost_send", ["look-up", "resend"])
async def test_a_watch_that_finds_no_task_never_sends(lost_send):
    async with pair(settings={"look_up_for": 0.2, "lost_send": lost_send}) as (agent, worker):
        heard = await worker.watch(new_call())
    assert not agent.entries("send")
    if lost_send == "resend":
        assert heard.last.state == "resend"
    else:
        assert heard.last.fault.startswith("send lost")


async def test_a_look_up_in_a_shared_context_finds_only_its_own_task():
    when = {"mine": Behaviour(reply="never", then="wait")}
    async with pair(Behaviour(then="wait"), when=when) as (agent, worker):
        await worker.begin("earlier", context_id="shared")
        mine = worker.start("mine", context_id="shared")
        await agent.wait_for("started", 2)
        await worker.stop(mine.call)
        assert agent.working == [agent.task("earlier")]


async def test_a_stop_finds_a_task_whose_reply_is_still_on_its_way():
    async with pair(Behaviour(reply="late", then="wait", listed_after=0.1)) as (agent, worker):
        watcher = worker.start()
        await agent.wait_for("started")
        stopped = await worker.stop(watcher.call)
        assert not agent.working
        await watcher
    assert stopped.last.state == watcher.last.state == "canceled"
    assert stopped.latest("task_id") == agent.task().id


async def test_a_late_reply_still_gives_the_id_to_cancel():
    plan = Behaviour(reply="late", reply_delay=600, then="wait")
    async with pair(plan, listing=False) as (agent, worker):
        watcher = worker.start()
        await agent.wait_for("started")
        assert (await worker.stop(watcher.call)).last.obstacle.startswith("send lost")
        agent.reply_now()
        await watcher.until(lambda heard: heard.latest("task_id"))
        await worker.stop(watcher.next_call())
        assert not agent.working


@pytest.mark.parametrize(("reply", "is_retried"), [("rate-limited", True), ("rejected", False)])
async def test_a_declined_send_is_unsent(reply, is_retried):
    async with pair(Behaviour(reply=reply)) as (agent, worker):
        heard = await worker.start()
    assert (heard.last.state, heard.last.retry_in is not None) == ("unsent", is_retried)
    assert not agent.tasks


@pytest.mark.parametrize("card_is_known", [True, False])
async def test_a_connection_that_was_never_made_may_be_retried(card_is_known):
    async with SimulatedAgent() as agent, Worker(agent.url) as worker:
        if card_is_known:
            assert await worker.adapter.prepare() is None
        await agent.go_offline()
        heard = await worker.start()
    assert (heard.last.state, heard.last.retry_in) == ("unsent", 0)
    assert heard.last.detail.startswith("no connection")


async def test_an_agent_that_chooses_its_own_contexts_gets_one_task():
    async with pair(keeps_context=False) as (agent, worker):
        heard = await worker.start()
        chosen = await worker.start("again", context_id="the user's")
    assert (heard.last.state, heard.last.context_id) == ("completed", agent.task().context_id)
    assert chosen.last.state == "unsent"


async def test_a_card_that_wrongly_promises_streaming_costs_no_second_task():
    async with pair() as (agent, worker):
        await worker.adapter.prepare()
        agent.streaming = False
        heard = await worker.start()
    assert (heard.last.state, heard.text) == ("completed", agent.task().output)
