"""Keep, undo and resume as tools, judged by what the steps wrote."""

import asyncio

import pytest

from countermand.gateway.mcp import calls
from tests.gateway.mcp.hosts import OLD, Progress, User, accept, said
from tests.support.fleet import eventually

pytestmark = pytest.mark.heavy


async def stopped(host):
    id = (await host.call_tool("chores", {"names": ["a", "b"]})).structured_content["id"]
    assert not (await host.call_tool("cancel", {"id": id, "keep": True})).is_error
    return id


async def test_a_model_keeps_resumes_and_undoes(hosts, book, era):
    async with hosts.over_http(era) as host:
        tools = {tool.name: tool.annotations for tool in (await host.list_tools()).tools}
        assert all(tools[name].destructive_hint for name in ("cancel", "undo", "resume"))
        old = await stopped(host)
        for name, field in [("undo", "undo"), ("resume", "reuse")]:
            dry = await host.call_tool(name, {"id": old, "dry_run": True})
            assert sorted(dry.structured_content["forecast"][field]) == ["a", "b"]
        for name, arguments, why in [
            ("cancel", {"keep": "yes"}, "keep"),
            ("undo", {"names": []}, "names is empty"),
            ("undo", {"names": ["z"]}, "nothing called 'z'"),
            ("undo", {"force": True}, "force"),
            ("resume", {"budget": 9}, "budget"),
            ("resume", {"arguments": {"names": 7}}, "invalid input for chores"),
        ]:
            refused = await host.call_tool(name, {"id": old, **arguments})
            assert refused.is_error and why in said(refused)
    assert book.log == ["+a", "+b"]
    async with hosts.over_http(era, User(accept("1"))) as host:
        new = await host.call_tool("resume", {"id": old, "arguments": {"names": ["a", "c"]}})
        id = new.structured_content["id"]
        assert new.structured_content["state"] == "completed" and f"resumes {old}" in said(new)
        again = await host.call_tool("resume", {"id": old})
        assert "resumed already" in said(again) and again.structured_content["id"] == id
        assert not (await host.call_tool("undo", {"id": id, "names": ["a"]})).is_error
    assert book.log == ["+a", "+b", "-b", "+c", "-a"]


async def test_a_resume_whose_call_is_cancelled_stops_and_keeps_its_work(hosts, book):
    async with hosts.over_http(OLD) as host:
        old = await stopped(host)
    user, progress = User(), Progress()
    async with hosts.over_http(OLD, user) as host:
        call = asyncio.create_task(
            host.call_tool("resume", {"id": old}, progress_callback=progress)
        )
        await eventually(lambda: user.forms)
        call.cancel()
        outcome = await (await hosts.run(await progress.run_id())).outcome()
    assert (outcome.state, outcome.clean, book.log) == ("canceled", True, ["+a", "+b"])


async def test_an_undo_that_outlasts_the_wait_does_not_read_as_done(hosts, book, monkeypatch):
    async with hosts.over_http() as host:
        id = await stopped(host)
    book.hold("-a")
    undoing = asyncio.create_task((await hosts.run(id)).undo())
    await book.reached("-a")
    monkeypatch.setattr(calls, "_LEAST_WAIT", 0.3)
    (await hosts.fleet.client()).config.gateway.mcp_wait = 0.3
    await hosts.open(worker=False)
    async with hosts.over_http() as host:
        waited = await host.call_tool("undo", {"id": id})
        assert waited.is_error and "has not finished" in said(waited)
        book.release()
        await undoing
        monkeypatch.setattr(calls, "_LEAST_WAIT", 80)
        assert not (await host.call_tool("undo", {"id": id})).is_error
    assert book.log == ["+a", "+b", "-b", "-a"]
