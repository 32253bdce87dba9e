"""Agno's rules, on the simulated agent. dev/interop/a2a holds the same against the real one."""

import pytest

from countermand.agents.runtime.remote import Remote
from countermand.model.values import Part
from countermand.testing.a2a import Behaviour, SimulatedAgent
from tests.agents.a2a.delegations import doomed, errand, text_of
from tests.agents.a2a.driver import Worker, pair
from tests.support.fleet import effects, shown


def agno(**plan):
    return pair(Behaviour(**plan), dialect="agno")


@pytest.mark.heavy
@pytest.mark.rare
async def test_an_agno_run_is_lost_with_its_worker_and_its_text_is_kept(fleet, book, monkeypatch):
    monkeypatch.setattr(Remote, "lag_seconds", 1)
    waiting = Behaviour(then="wait")
    async with (
        SimulatedAgent(waiting, dialect="agno") as stored,
        SimulatedAgent(Behaviour(then="wait", read="not-found"), dialect="agno") as forgetful,
        SimulatedAgent(waiting, dialect="agno") as team,
    ):
        agents = {"stored": stored, "forgetful": forgetful, "team": team}
        settings = {"team": {"dialect": "agno", "endpoint": f"{team.url}/a2a/teams/crew"}}
        async with doomed(fleet, settings, **agents) as runs:
            for run in runs.values():
                await shown(run, lambda outcome: "chunk 3" in text_of(outcome))
        await fleet.serve(errand)
        for name, run in runs.items():
            outcome, task = await run.outcome(), agents[name].task()
            assert (outcome.state, effects(outcome)) == ("failed", {"hold": "undone"})
            assert "run lost" in outcome.error
            assert text_of(outcome) == task.output
            assert not task.working and not outcome.artifacts[0].complete

        await shown(runs["stored"], lambda outcome: outcome.clean)
        assert book.undos["stored"].result.text == stored.task().output

        [child] = (await shown(runs["team"], lambda o: o.children[0].effect == "undone")).children
        assert team.task().cancels and "-team" in book.log
        assert child.clean is False and "members" in child.detail

        [child] = (await runs["forgetful"].show()).children
        assert (child.stop, child.clean, child.effect) == ("unconfirmed", False, "undo-held")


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


async def test_a_team_is_cleanly_stopped_only_by_the_end_of_its_stream():
    async with SimulatedAgent(Behaviour(then="run"), dialect="agno") as agent:
        settings = {"dialect": "agno", "endpoint": f"{agent.url}/a2a/teams/crew"}
        async with Worker(agent.url, **settings) as holder, Worker(agent.url, **settings) as other:
            watcher = await holder.begin()
            stopped = await other.stop(watcher.next_call())
            await watcher
    assert (watcher.last.state, watcher.last.unclean) == ("canceled", None)
    assert stopped.last.state == "canceled" and "members" in stopped.last.unclean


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
