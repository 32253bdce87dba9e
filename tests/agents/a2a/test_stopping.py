"""A stop counts only when it has been read back."""

import asyncio
import itertools

import pytest

from countermand.agents.runtime.concurrency import cancel_all
from countermand.testing.a2a import Behaviour
from tests.agents.a2a.driver import DIALECTS, Worker, pair


def running(**more):
    return Behaviour(then="run", pace=0.02, **more)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_cancel_carries_its_reason_and_keeps_the_partial_output(dialect):
    async with pair(running(), dialect=dialect) as (agent, worker):
        watcher = await worker.begin()
        stopped = await worker.stop(watcher.next_call(stop_by=1_800_000_000))
        assert not agent.working
        await watcher
    assert stopped.last.state == watcher.last.state == "canceled"
    assert stopped.text == watcher.text == agent.task().output
    reason = {"code": "client-requested", "by": "checkout", "note": "user left"}
    told = {"countermand": {"reason": reason, "stop_by": "2027-01-15T08:00:00.000Z"}}
    assert agent.task().cancels[0] == told


@pytest.mark.parametrize(
    "way", ["stop-slowly", "stop-with-error", "stop-silently", "stop-when-asked-again"]
)
async def test_a_stop_is_seen_whatever_the_cancel_said(way):
    async with pair(running(on_cancel=way, stop_delay=0.1)) as (agent, worker):
        watcher = await worker.begin()
        stopped = await worker.stop(watcher.next_call())
        assert not agent.working
    assert (stopped.last.state, stopped.text) == ("canceled", agent.task().output)


@pytest.mark.parametrize("dialect", ["jsonrpc-1.0", "http+json"])
@pytest.mark.parametrize(
    ("plan", "heading", "case"),
    [
        ({"on_cancel": "keep-working"}, "still working", "acknowledged"),
        ({"on_cancel": "internal-error"}, "refused", "internal error"),
        ({"on_cancel": "unsupported"}, "refused", "unsupported"),
        ({"on_cancel": "not-cancelable"}, "refused", "not cancelable"),
        ({"on_cancel": "not-found"}, "not found", "not found"),
        ({"on_cancel": "silence"}, "unreachable", "no answer"),
        ({"on_cancel": "keep-working", "read": "not-found"}, "not found", "acknowledged"),
        ({"on_cancel": "keep-working", "read": "silence"}, "unreachable", "acknowledged"),
    ],
)
async def test_a_task_that_has_not_stopped_is_never_an_end(plan, heading, case, dialect):
    def named(heard):
        obstacle = heard.latest("obstacle") or ""
        return obstacle.startswith(heading) and case in obstacle

    async with pair(running(**plan), dialect=dialect) as (agent, worker):
        watcher = await worker.begin()
        stopping = worker.stop(watcher.next_call())
        await agent.wait_for("get")
        await stopping.until(named)
        assert agent.working
        assert stopping.latest("state") is None
        assert not watcher.done


async def test_a_cancel_that_blocks_ends_as_the_work_does():
    async with pair(running(on_cancel="block")) as (agent, worker):
        watcher = await worker.begin()
        stopping = await worker.stop(watcher.next_call()).until(lambda h: h.latest("obstacle"))
        agent.release()
        await stopping
    assert (stopping.last.state, stopping.text) == ("completed", agent.task().output)


async def test_a_task_that_had_completed_is_reported_as_completed():
    async with pair() as (agent, worker):
        stopped = await worker.stop((await worker.start()).next_call())
    assert (stopped.last.state, stopped.text) == ("completed", agent.task().output)


async def test_an_agent_that_comes_back_is_stopped_by_a_worker_that_never_saw_it():
    async with pair(running()) as (agent, worker), Worker(agent.url) as other:
        watcher = await worker.begin()
        await agent.go_offline()
        stopping = await other.stop(watcher.next_call()).until(lambda h: h.latest("obstacle"))
        assert stopping.last.obstacle.startswith("unreachable")
        await agent.go_online()
        await stopping
        assert not agent.working
    assert stopping.last.state == "canceled"


@pytest.mark.parametrize("quirk", [{"read": "doubled"}, {"read": "dropped"}, {"stream": "hangs"}])
async def test_the_watcher_has_each_chunk_once_after_another_worker_cancels(quirk):
    async with pair(running(**quirk)) as (agent, worker), Worker(agent.url) as other:
        watcher = await worker.begin()
        await agent.wait_for("chunk", 3)
        await other.stop(watcher.next_call())
        await watcher
    assert (watcher.last.state, watcher.text) == ("canceled", agent.task().output)


async def test_what_an_agent_says_it_left_behind_is_passed_on():
    async with pair(running(unclean="a refund failed")) as (_, worker):
        watcher = await worker.begin()
        stopped = await worker.stop(watcher.next_call())
        await watcher
    assert stopped.last.unclean == watcher.last.unclean == "a refund failed"


async def test_open_streams_and_silent_cancels_delay_no_other_stop():
    mute = {"mute": Behaviour(chunks=1, then="wait", on_cancel="silence", read="silence")}
    async with pair(Behaviour(chunks=1, then="wait"), when=mute) as (agent, worker):
        watchers = await asyncio.gather(*map(worker.begin, ["mute"] * 101 + ["polite"] * 5))
        stops = [worker.stop(watcher.next_call()) for watcher in watchers]
        for stop in stops[101:]:
            assert (await stop).last.state == "canceled"
        assert {task.message for task in agent.working} == {"mute"}
        assert len(agent.entries("card")) == 1


async def test_a_read_that_is_given_up_at_any_point_leaves_no_connection_that_hangs():
    async with pair(Behaviour(then="wait")) as (agent, worker):
        peer, call = worker.adapter.client, (await worker.begin()).next_call()
        for turns in itertools.count():
            reading = asyncio.create_task(peer.get(call))
            for _ in range(turns):
                await asyncio.sleep(0)
            if reading.done():
                break
            await cancel_all([reading])
            assert (await peer.get(call)).task_id == agent.task().id
