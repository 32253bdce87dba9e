"""The official clients, each in an environment of its own, against `countermand gateway`."""

import asyncio
import json
import os
from pathlib import Path

import pytest

from countermand.testing import Behaviour, SimulatedAgent, local_temporal
from dev.interop.environments import QUIET, node_environment, python_environment
from tests.gateway import delegations
from tests.support.fleet import Fleet

CLIENTS = Path(__file__).parent / "clients"
PINS = Path(__file__).parents[1] / "a2a/pins"
SCRIPTS = {"a2a-sdk-1": "sdk_1.py", "a2a-sdk-0.3": "sdk_0_3.py", "a2a-js": "sdk_js.cjs"}
TOKEN = "interop-token"

# The first test of a client also installs it.
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
async def gateway(tmp_path_factory):
    """The URL of a delegation that hands its text to an agent, and that agent."""
    slow = Behaviour(then="run", pace=0.05)
    async with (
        local_temporal(ui_port=None) as temporal,
        SimulatedAgent(Behaviour(chunks=["done"]), when={"slow": slow}) as agent,
        Fleet(temporal, tmp_path_factory.mktemp("fleet"), {"agent": {"a2a": agent.url}}) as fleet,
    ):
        fleet.config["gateway"] = {"keys": [{"principal": "checkout", "token_env": "TOKEN"}]}
        await fleet.serve(delegations)
        arguments = ("gateway", delegations.__name__, "--json", "--port", 0)
        process = await fleet.process(*arguments, env={"TOKEN": TOKEN})
        yield json.loads(await process.stdout.readline())["url"] + "/a2a/agents/relay", agent


def command(client):
    script = CLIENTS / SCRIPTS[client]
    if client == "a2a-js":
        modules = node_environment(client, PINS / "package.json") / "node_modules"
        return ["node", script], {"NODE_PATH": str(modules)}
    return [python_environment(client, PINS / f"{client}.txt"), script], {}


@pytest.mark.parametrize(
    ("client", "transport"),
    [
        ("a2a-sdk-1", "JSONRPC"),
        ("a2a-sdk-1", "HTTP+JSON"),
        ("a2a-sdk-0.3", "JSONRPC"),
        ("a2a-js", "JSONRPC"),
        ("a2a-js", "HTTP+JSON"),
    ],
)
async def test_it_starts_streams_and_cancels(gateway, client, transport):
    url, agent = gateway
    program, variables = await asyncio.to_thread(command, client)
    process = await asyncio.create_subprocess_exec(
        *program,
        *(url, TOKEN, transport),
        env=os.environ | QUIET | variables,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    out, err = await process.communicate()
    assert process.returncode == 0, err.decode()

    seen = json.loads(out)
    assert seen["sent"] == ["completed", "done"]
    assert seen["receipt"] in ("working", "canceled") and seen["final"] == "canceled"
    assert seen["too_late"]
    ours = seen["metadata"]["countermand"]
    [child] = ours["children"]
    assert (ours["clean"], ours["reason"]["by"], child["stop"]) == (True, "checkout", "confirmed")
    log = [entry for entry in agent.log if entry.task_id == child["taskId"]]
    written = "".join(entry.detail for entry in log if entry.kind == "chunk")
    assert seen["streamed"] == seen["kept"] == written
    [cancel, *_] = [entry for entry in log if entry.kind == "cancel"]
    # Over HTTP+JSON the JavaScript client sends a cancel with no body.
    reason = "client-requested" if (client, transport) == ("a2a-js", "HTTP+JSON") else "user-left"
    assert cancel.detail["countermand"]["reason"]["code"] == reason
    assert not agent.working
