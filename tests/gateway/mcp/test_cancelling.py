"""What ends a run, and what does not: cancels, dropped connections, and a gateway that stops."""

import asyncio
import json

import pytest
from httpx_sse import EventSource

from countermand.client.rpc import describe
from countermand.testing import Behaviour
from tests.gateway import harness
from tests.gateway.mcp.hosts import ACCEPT, Progress, open_session, said
from tests.support.fleet import effects, eventually, stops

pytestmark = pytest.mark.heavy

NEW_ERA = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


async def call_and_drop(http, url, agent, headers, meta):
    """Call `booking`, and drop the connection once the agent is at work. Gives the run's id."""
    params = {"name": "booking", "arguments": {"text": "hi"}, "_meta": {"progressToken": 1, **meta}}
    body = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": params}
    async with http.stream("POST", url, json=body, headers=headers) as response:
        events = EventSource(response).aiter_sse()
        first = json.loads((await anext(events)).data)
        await eventually(lambda: agent.tasks)
    return first["params"]["message"].removeprefix("run ")


async def test_a_hosts_cancel_stops_the_agent_and_undoes_the_step(hosts, era, agent, book):
    agent.behaviour, progress = Behaviour(then="wait", progress="thinking"), Progress()
    async with hosts.over_http(era) as host:
        calling = asyncio.create_task(host.call_tool("booking", {"text": "hi"}, None, progress))
        await eventually(lambda: "helper: thinking" in progress.messages)
        calling.cancel()
        outcome = await (await hosts.run(await progress.run_id())).outcome()
    assert (outcome.state, outcome.clean, outcome.reason.code) == (
        "canceled",
        True,
        "client-requested",
    )
    assert [task.state for task in agent.tasks] == ["canceled"]
    assert book.log == ["+hold", "-hold"]


async def test_a_cancel_that_overtakes_the_start_leaves_nothing(hosts, fleet, monkeypatch, book):
    client, reached = await fleet.client(), asyncio.Future()
    start = client.start

    async def on_its_way(*arguments, **options):
        reached.set_result((arguments, options))
        await asyncio.Future()

    monkeypatch.setattr(client, "start", on_its_way)
    async with hosts.over_http() as host:
        calling = asyncio.create_task(host.call_tool("booking", {"text": "hi"}))
        arguments, options = await reached
        calling.cancel()
        await asyncio.wait([calling])
    await eventually(lambda: describe(client.temporal, options["id"]))
    late = await start(*arguments, **options)
    assert (await late.outcome()).state == "canceled" and not book.begun


async def test_a_long_run_is_followed_and_cancelled_by_plain_tools(hosts, era, agent, book):
    hosts.config["mcp_wait"], agent.behaviour = "50ms", Behaviour(then="wait")
    book.failing.add("-hold")
    async with hosts.over_http(era) as host:
        pending = await host.call_tool("booking", {"text": "hi"})
        assert not pending.is_error and "do not start it again" in said(pending)
    run = {"id": pending.structured_content["id"]}
    await eventually(lambda: agent.tasks)
    async with hosts.over_http(era) as host:
        assert "Waiting on helper" in said(await host.call_tool("status", run))
        first = await host.call_tool("cancel", run | {"note": "changed my mind"})
        assert first.structured_content["state"] in ("canceling", "canceled")
        outcome = await (await hosts.run(run["id"])).outcome()
        result = await host.call_tool("cancel", run)
    assert (effects(outcome), stops(outcome)) == ({"hold": "undo-failed"}, {"helper": "confirmed"})
    assert outcome.reason.note == "changed my mind" and book.standing == {"hold"}
    assert result.is_error and result.structured_content["clean"] is False
    assert "NOT CLEAN" in said(result) and "Left: hold is undo-failed (" in said(result)


async def test_a_cancel_after_the_commit_is_too_late(hosts):
    async with hosts.over_http() as host:
        run = {"id": (await host.call_tool("committed")).structured_content["id"]}
        result = await host.call_tool("cancel", run)
        assert result.is_error and "too late" in said(result)
        done = await host.call_tool("answer", run | {"value": "no"})
    assert done.structured_content["state"] == "completed"


async def test_a_dropped_connection_is_a_cancel_in_the_new_era(hosts, agent, book):
    agent.behaviour = Behaviour(then="wait")
    await hosts.open()
    headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call"}
    async with harness.client() as http:
        id = await call_and_drop(
            http, hosts.url, agent, ACCEPT | headers | {"Mcp-Name": "booking"}, NEW_ERA
        )
    assert (await (await hosts.run(id)).outcome()).state == "canceled" and not book.standing


async def test_in_the_old_era_a_run_outlives_its_connection_and_not_its_session(hosts, agent, book):
    agent.behaviour = Behaviour(then="wait")
    await hosts.open()
    async with harness.client() as http:
        session = await open_session(http, hosts.url)
        kept = await hosts.run(await call_and_drop(http, hosts.url, agent, session, {}))
        agent.tasks[0].release()
        assert (await kept.outcome()).state == "completed"

        session = await open_session(http, hosts.url)
        ended = await hosts.run(await call_and_drop(http, hosts.url, agent, session, {}))
        await http.delete(hosts.url, headers=session)
    assert (await ended.outcome()).state == "canceled"


async def test_a_gateway_that_stops_gives_the_id_and_the_run_goes_on(hosts, era, agent, book):
    agent.behaviour = Behaviour(then="wait")
    async with hosts.over_http(era) as host:
        await host.list_tools()
        calling = asyncio.create_task(host.call_tool("booking", {"text": "hi"}))
        await eventually(lambda: agent.tasks)
        await hosts.gateway.aclose()
        pending = (await calling).structured_content
    assert pending["state"] == "working"
    agent.tasks[0].release()
    assert (await (await hosts.run(pending["id"])).outcome()).state == "completed"


async def test_past_max_streams_a_call_gives_its_id_at_once_and_can_still_cancel(hosts):
    hosts.config["max_streams"], progress = 1, Progress()
    await hosts.open(worker=False)
    async with hosts.over_http() as host:
        waiting = asyncio.create_task(host.call_tool("interview", {}, None, progress))
        await progress.run_id()
        pending = await host.call_tool("interview")
        assert "no worker is polling" in said(pending)
        result = await host.call_tool("cancel", {"id": pending.structured_content["id"]})
        assert result.structured_content["state"] == "canceling" and not waiting.done()
        waiting.cancel()
