"""`countermand probe` says of an agent what the agent's own log shows."""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from countermand.agents.a2a.probe import probe
from countermand.model.errors import Unavailable
from countermand.testing import Behaviour, SimulatedAgent
from tests.agents.a2a.driver import pair
from tests.support.fleet import Finished

COMMAND = Path(sys.executable).with_name("countermand")


async def probed(plan, wait=60, grace=60, **options):
    async with pair(Behaviour(**{"then": "wait", **plan}), **options) as (agent, worker):
        found = await probe(worker.adapter, "go", wait, grace, asyncio.Event())
        assert len(agent.entries("send")) == 1
        assert bool(agent.working) == (found.stop == "unconfirmed")
        return found


@pytest.mark.parametrize(
    ("plan", "options", "expected"),
    [
        ({}, {}, ("jsonrpc-1.0", "confirmed", "read-back", True)),
        ({}, {"dialect": "jsonrpc-0.3"}, ("jsonrpc-0.3", "confirmed", "read-back", False)),
        ({"read": "dropped"}, {}, ("jsonrpc-1.0", "confirmed", "stream-only", True)),
        ({"read": "not-found"}, {"dialect": "agno"}, ("agno", "confirmed", "stream-only", False)),
        ({"on_cancel": "complete"}, {}, ("jsonrpc-1.0", "finished", "read-back", True)),
        ({"chunks": 0}, {"wait": 0}, ("jsonrpc-1.0", "confirmed", "none", True)),
        (
            {"chunks": 0, "reply": "late", "reply_delay": 0.2},
            {"wait": 0, "listing": False},
            ("jsonrpc-1.0", "confirmed", "none", False),
        ),
    ],
)
async def test_the_findings_are_what_the_agent_did(plan, options, expected):
    found = await probed(plan, **options)
    assert (found.dialect, found.stop, found.partial_output, found.look_up) == expected


async def test_a_task_that_was_never_named_is_unconfirmed():
    found = await probed({"reply": "dropped"}, dialect="jsonrpc-0.3")
    assert (found.stop, found.task_id) == ("unconfirmed", None)
    assert found.detail.startswith("send lost")


@pytest.mark.parametrize(("then", "words"), [("complete", "--message"), ("fail", "gave up")])
async def test_a_task_that_ends_by_itself_shows_nothing_about_a_cancel(then, words):
    found = await probed({"then": then, "chunks": 0})
    assert found.stop is None and words in found.detail


async def test_a_refused_send_is_an_error():
    with pytest.raises(Unavailable, match="took no task: not authorized"):
        await probed({}, token="s3cret")


async def launch(folder, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return await asyncio.create_subprocess_exec(COMMAND, "probe", *arguments, cwd=folder, **pipes)


async def finish(process):
    out, err = await process.communicate()
    return Finished(process.returncode, out.decode(), err.decode())


async def test_the_command_warns_and_uses_the_auth_in_the_current_folder(tmp_path):
    (tmp_path / "signing.py").write_text(
        "import httpx\n"
        "class Auth(httpx.Auth):\n"
        "    def auth_flow(self, request):\n"
        "        request.headers['Authorization'] = 'Bearer s3cret'\n"
        "        yield request\n"
    )
    async with SimulatedAgent(Behaviour(then="wait"), token="s3cret") as agent:
        (tmp_path / "agents.yaml").write_text(
            f"agents:\n  writer: {{a2a: '{agent.url}', auth: 'signing:Auth'}}\n"
            f"  other: {{a2a: '{agent.url}', token_env: NO_SUCH_VARIABLE}}\n"
        )
        done = await finish(await launch(tmp_path, "writer", "--config", "agents.yaml", "--json"))
        assert agent.task().state == "canceled"
    assert (done.code, done.json["stop"], done.json["task_id"]) == (0, "confirmed", agent.task().id)
    assert "starts real work" in done.err


async def test_the_command_says_that_a_task_may_still_be_running(tmp_path, agent):
    agent.behaviour = Behaviour(then="wait", on_cancel="keep-working")
    done = await finish(await launch(tmp_path, agent.url, "--grace", "0.5s"))
    assert agent.working and done.code == 3
    assert "unconfirmed" in done.out and agent.task().id in done.out
    assert "may still be running" in done.err


async def test_an_interrupt_cancels_the_task_before_the_command_ends(tmp_path, agent):
    agent.behaviour = Behaviour(chunks=0, then="wait")
    process = await launch(tmp_path, agent.url, "--wait", "1h")
    await agent.wait_for("started")
    process.send_signal(signal.SIGINT)
    done = await finish(process)
    assert (done.code, agent.task().state) == (0, "canceled")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("nobody", "there is no agent called 'nobody'"),
        ("coder", "coder is an ACP agent"),
        ("http://me:s3cret@127.0.0.1:1", "give secrets with token_env"),
    ],
)
@pytest.mark.heavy
async def test_a_bad_agent_is_one_line(tmp_path, name, words):
    (tmp_path / "countermand.yaml").write_text("agents: {coder: {acp: [cat]}}")
    done = await finish(await launch(tmp_path, name))
    [line] = done.err.splitlines()
    assert done.code == 2 and words in line and "s3cret" not in line
