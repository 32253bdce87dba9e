"""Agno's rules, on the simulated agent. interop/a2a holds the same against the real one."""

import pytest

from countermand.model.values import Part
from countermand.testing.a2a import Behaviour, SimulatedAgent
from tests.a2a.driver import Worker, pair


def agno(**plan):
    return pair(Behaviour(**plan), dialect="agno")


async def test_messages_become_one_reply():
    async with agno(tokens=5) as (agent, worker):
        heard = await worker.start()
    assert (heard.last.state, heard.text) == ("completed", agent.task().output)
    assert heard.last.usage.tokens == 15
    assert heard.reports[0].held


async def test_a_crash_that_is_streamed_as_completed_is_a_failure():
    async with agno(then="fail") as (agent, worker):
        heard = await worker.start()
    assert (heard.last.state, heard.text) == ("failed", agent.task().output)


async def test_canceled_is_only_an_acknowledgement_and_the_stream_is_held_through_it():
    async with agno(then="run", on_cancel="keep-working") as (agent, worker):
        watcher = await worker.begin()
        stopping = worker.stop(watcher.next_call())
        await stopping.until(lambda h: (h.latest("obstacle") or "").startswith("still working"))
        assert agent.working
        assert not agent.entries("disconnected")
        agent.task().stop()
        await watcher
        await stopping
    assert watcher.last.state == stopping.last.state == "canceled"
    assert watcher.text == stopping.text == agent.task().output


async def test_without_a_db_the_end_of_the_stream_confirms_the_stop():
    async with agno(then="run", read="not-found") as (agent, worker):
        watcher = await worker.begin()
        stopping = worker.stop(watcher.next_call())
        await watcher
        assert not agent.working
    assert (watcher.last.state, watcher.text) == ("canceled", agent.task().output)
    assert stopping.latest("state") is None


async def test_the_notice_of_a_cancel_is_not_output():
    async with agno(chunks=0, then="wait") as (_, worker):
        watcher = await worker.start().until(lambda heard: heard.latest("task_id"))
        stopped = await worker.stop(watcher.next_call())
        await watcher
    assert watcher.chunks == stopped.chunks == []


@pytest.mark.parametrize(("path", "clean"), [("agents/writer", True), ("teams/crew", False)])
async def test_a_run_whose_holder_died_is_lost_and_a_team_is_then_not_clean(path, clean):
    async with SimulatedAgent(Behaviour(then="run"), dialect="agno") as agent:
        settings = {"dialect": "agno", "endpoint": f"{agent.url}/a2a/{path}"}
        async with Worker(agent.url, **settings) as holder:
            first = await holder.begin()
        await agent.wait_for("canceled")
        async with Worker(agent.url, **settings) as other:
            assert (await other.watch(first.next_call())).last.fault.startswith("run lost")
            stopped = await other.stop(first.next_call())
    assert agent.task().cancels
    assert (stopped.last.state, stopped.last.unclean is None) == ("canceled", clean)


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"on_cancel": "detach"}, "detach"), ({"message": Part.file(b"x")}, "media_type")],
)
async def test_what_agno_cannot_honour_is_refused_before_the_send(fields, words):
    async with agno() as (agent, worker):
        heard = await worker.start(**fields)
    assert heard.last.state == "unsent"
    assert words in heard.last.detail
    assert not agent.entries("send")
