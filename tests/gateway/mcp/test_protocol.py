"""What the specification asks of a server, beyond what the SDK does by itself."""

import pytest
from mcp import MCPError

from tests.gateway import harness
from tests.gateway.mcp.hosts import NEW, OLD, Progress, User, accept, open_session, said


async def test_a_cursor_is_refused_since_none_was_given_out(hosts, era):
    await hosts.open(worker=False)
    async with hosts.over_http(era) as host:
        for listing in (host.list_tools, host.list_resources, host.list_resource_templates):
            with pytest.raises(MCPError, match="cursor") as error:
                await listing(cursor="")
            assert error.value.code == -32602


@pytest.mark.parametrize(("era", "code"), [(OLD, -32002), (NEW, -32602)])
async def test_a_missing_resource_has_the_code_of_its_era(hosts, era, code):
    await hosts.open(worker=False)
    async with hosts.over_http(era) as host:
        for uri in ("countermand://runs/nobody", "file:///notes.txt"):
            with pytest.raises(MCPError) as error:
                await host.read_resource(uri)
            assert (error.value.code, error.value.data) == (code, {"uri": uri})


async def test_a_version_header_must_be_known_and_agree_with_the_body(hosts):
    await hosts.open(worker=False)
    meta = {
        "io.modelcontextprotocol/protocolVersion": NEW,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    body = harness.envelope("tools/list", {"_meta": meta})
    async with harness.client() as http:
        session = await open_session(http, hosts.url)
        for header in ({}, {"MCP-Protocol-Version": "2025-11-25"}):
            reply = await http.post(hosts.url, json=body, headers=session | header)
            assert reply.status_code == 400
            assert (reply.json()["id"], reply.json()["error"]["code"]) == (1, -32020)
        reply = await http.delete(hosts.url, headers=session | {"MCP-Protocol-Version": "1900"})
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, -32022)


async def test_a_request_state_serves_only_the_call_that_was_given_it(hosts, agent):
    async with hosts.over_http(NEW, User()) as host:

        async def call(text, **more):
            return await host.session.call_tool(
                "approval", {"text": text}, allow_input_required=True, **more
            )

        progress = [Progress(), Progress()]
        asked, _ = [await call("paint", progress_callback=each) for each in progress]
        ids = [await each.run_id() for each in progress]
        yes = dict.fromkeys(asked.input_requests, accept("yes"))
        for text, state in [
            ("paint", asked.request_state.replace(*ids)),
            ("burn", asked.request_state),
        ]:
            with pytest.raises(MCPError, match="requestState"):
                await call(text, input_responses=yes, request_state=state)
    assert all([(await (await hosts.run(id)).show()).questions for id in ids]) and not agent.tasks


async def test_a_flood_of_progress_is_thinned(hosts):
    progress = Progress()
    async with hosts.over_http() as host:
        result = await host.call_tool("chatty", {"lines": 300}, None, progress)
    assert not result.is_error and 1 < len(progress.messages) < 300


async def test_a_caller_past_its_rate_is_refused_all_but_a_cancel(hosts):
    hosts.config["mcp_calls_per_minute"] = 1
    await hosts.open(worker=False)
    async with hosts.over_http() as host:
        assert "there is no run" in said(await host.call_tool("status", {"id": "nobody"}))
        assert "gateway.mcp_calls_per_minute" in said(await host.call_tool("relay", {}))
        assert "there is no run" in said(await host.call_tool("cancel", {"id": "nobody"}))
