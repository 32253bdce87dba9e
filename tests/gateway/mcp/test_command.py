"""`countermand mcp`, and the commands without the extra."""

import asyncio
import json
import sys

import pytest

from countermand.gateway import mcp
from countermand.testing import Behaviour
from tests.gateway import harness
from tests.gateway.mcp import delegations
from tests.gateway.mcp.hosts import NEW, OLD, Progress, User, accept
from tests.support.fleet import eventually, shown

PIPE = asyncio.subprocess.PIPE


@pytest.mark.parametrize("era", [pytest.param(OLD, marks=pytest.mark.heavy), NEW])
@pytest.mark.heavy
async def test_a_host_on_stdio_calls_approves_and_cancels(hosts, fleet, era, agent, book):
    await fleet.serve(delegations)
    progress, text = Progress(), "x" * 70_000
    async with hosts.over_stdio(era, User(accept("yes")), "--budget-tokens", "7") as host:
        outcome = (await host.call_tool("approval", {"text": "hi"})).structured_content
        assert (outcome["state"], outcome["spend"]["budget"]["tokens"]) == ("completed", 7)
        assert (await host.call_tool("echo", {"value": text})).structured_content["result"] == text
        agent.behaviour = Behaviour(then="wait")
        calling = asyncio.create_task(host.call_tool("relay", {"text": "hi"}, None, progress))
        await eventually(lambda: len(agent.tasks) == 2)
        calling.cancel()
        outcome = await (await hosts.run(await progress.run_id())).outcome()
    assert outcome.state == agent.tasks[1].state == "canceled"


@pytest.mark.parametrize("how", ["closes stdin", pytest.param("SIGTERM", marks=pytest.mark.heavy)])
@pytest.mark.heavy
@pytest.mark.rare
async def test_a_host_that_leaves_cancels_the_runs_whose_ids_it_was_not_given(
    hosts, fleet, how, agent
):
    agent.behaviour = Behaviour(then="wait")
    await fleet.serve(delegations)
    server = await fleet.process("mcp", delegations.__name__, stdin=PIPE, stderr=PIPE)

    async def call(number, name, arguments, capabilities, until):
        meta = {
            "io.modelcontextprotocol/protocolVersion": NEW,
            "io.modelcontextprotocol/clientCapabilities": capabilities,
            "progressToken": number,
        }
        params = {"name": name, "arguments": arguments, "_meta": meta}
        body = {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}
        server.stdin.write(json.dumps(body).encode() + b"\n")
        lines = [json.loads(await server.stdout.readline())]
        while until not in lines[-1]:
            lines.append(json.loads(await server.stdout.readline()))
        return await hosts.run(lines[0]["params"]["message"].removeprefix("run "))

    given = await call(1, "interview", {}, {}, until="result")
    at_a_form = await call(2, "interview", {}, {"elicitation": {}}, until="result")
    at_work = await call(3, "relay", {"text": "hi"}, {}, until="params")
    await eventually(lambda: agent.tasks)
    server.terminate() if how == "SIGTERM" else server.stdin.close()
    assert (await server.wait(), await server.stderr.read()) == (0, b"")
    assert (await at_work.outcome()).state == agent.tasks[0].state == "canceled"
    assert (await at_a_form.outcome()).state == "canceled"
    await given.answer("blue")
    await shown(given, lambda outcome: [each.text for each in outcome.questions] == ["Sure?"])


async def test_without_the_extra_the_command_says_what_to_install_and_the_gateway_imports():
    script = (
        "import sys; sys.modules.update(mcp=None, jsonschema=None)\n"
        "import countermand.gateway.app\n"
        "from countermand.cli import main; main()"
    )
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", script, "mcp", stderr=PIPE)
    _, err = await process.communicate()
    assert (process.returncode, err.decode()) == (2, f"error: {mcp.NEEDS_EXTRA}\n")


async def test_a_gateway_with_an_older_sdk_serves_all_but_mcp(site, monkeypatch):
    monkeypatch.setattr(mcp, "version", lambda name: "1.26.0")
    assert harness.result(await (await site.agent("echo")).send({"a": 1})) == {"a": 1}
    reply = await site.http.post(site.url + "/mcp", json={})
    assert (reply.status_code, reply.json()["error"]["message"]) == (404, mcp.NEEDS_EXTRA)
