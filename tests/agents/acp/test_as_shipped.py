"""What shipped agents do beyond the protocol's happy path: logins, noise, late chunks, usage."""

import json
import logging
import re
import sys

import pytest
from pydantic import ValidationError

from countermand.agents.acp import turn
from countermand.agents.acp.settings import ACPSettings
from countermand.agents.acp.wire import Wire
from countermand.agents.secrets.scrubber import Scrubber
from countermand.model.errors import ConfigError
from tests.agents.acp.harness import until

pytestmark = pytest.mark.heavy

KEY = {"env": {"KEY": "k"}}


def methods(agent):
    return [event["message"].get("method") for event in agent.events("received")]


def spend(task):
    return [(report.state, report.usage.plain()) for report in task.reports if report.usage]


async def test_an_agent_that_asks_is_authenticated_with_its_key(begin, version):
    agent, task = begin("--needs-key", "KEY", speaks=version, **KEY)
    assert (await task.end()).state == "completed"
    [login] = agent.received("authenticate" if version == 1 else "auth/login")
    assert login["params"] == {"methodId": "api-key"}


async def test_a_configured_method_is_used_before_the_session(begin):
    agent, task = begin("--needs-key", "KEY", speaks=1, auth_method="api-key", **KEY)
    assert (await task.end()).state == "completed"
    assert methods(agent)[:3] == ["initialize", "authenticate", "session/new"]


@pytest.mark.parametrize(
    ("arguments", "settings", "tried", "expected"),
    [
        (["--needs-login"], {}, [], "pass_env.*auth_method can be one of browser"),
        (["--needs-key", "KEY"], {}, ["api-key"], "pass_env.*with api-key: KEY is not set"),
        (["--needs-key", "KEY"], {"auth_method": "key"}, ["key"], "one of browser, api-key"),
    ],
)
async def test_a_login_that_cannot_be_made_says_how(begin, arguments, settings, tried, expected):
    agent, task = begin(*arguments, speaks=1, **settings)
    assert re.search(expected, (await task.end()).detail)
    assert [each["params"]["methodId"] for each in agent.received("authenticate")] == tried
    assert agent.received("session/prompt") == []


async def test_a_login_that_waits_for_a_person_can_be_cancelled(begin):
    agent, task = begin("--needs-login", auth_method="browser")
    await until(lambda: agent.received("auth/login"))
    assert (await task.stop()).state == "canceled" and agent.alive() == []


async def test_noise_is_logged_without_secrets_and_skipped(begin, caplog, monkeypatch):
    monkeypatch.setenv("KEY", "sk-very-secret")
    caplog.set_level(logging.INFO)
    noise = ["--banner", "using sk-very-secret", "--set-up", "0.2", "--noise", "\x1b]0;a\a"]
    _, task = begin(*noise, "say:ha", "say:ha", pass_env=["KEY"])
    assert (await task.end()).state == "completed" and task.text == "haha"
    assert "using [secret]" in caplog.text and "sk-very-secret" not in caplog.text


A, B = (json.dumps({"jsonrpc": "2.0", "method": name}) for name in "ab")
OURS = '{"jsonrpc": "2.0", "id": 0, "method": "ours", "params": {}}'


@pytest.mark.parametrize(
    ("output", "heard"),
    [
        (f"\ufeff{A}", "a"),
        (f"Loading 1%\rLoading 2%\r{A} done", "a"),
        (f'{{"level": "info"}}{{"half {A}{B}', "ab"),
        (f"{A}\n{A}", "aa"),
        (f"sending {A}\n{A}\nsending {A}\n{A}", "aa"),
        (f"{A}\nsent {A}\n{B}\nsent {B}", "ab"),
        (f"received {OURS}", ""),
        (f'{{"level": "debug", "sent": {A}}}', ""),
        ('{"level": "info", "id": 0, "error": "no cache"}', ""),
        ('{"level": "info", "method": "GET"}\n42\nno "jsonrpc" field', ""),
    ],
)
def test_each_message_amid_noise_is_read_once_and_no_log_is_taken_for_one(output, heard):
    messages = []
    wire = Wire(lambda _: None, messages.append, Scrubber([]))
    request = wire.request("ours", {})
    wire.feed(output.encode() + b"\n")
    assert "".join(message["method"] for message in messages) == heard
    assert not request.done and wire.broken is None


@pytest.mark.parametrize("output", [f"{A[:-5]}{B}", f"{A[:20]}WARN slow\n{A[20:]}", f"[{A}]"])
def test_a_message_that_is_lost_is_not_passed_over_as_noise(output):
    wire = Wire(lambda _: None, lambda _: None, Scrubber([]))
    wire.feed(output.encode() + b"\n")
    assert "not JSON-RPC" in wire.broken


async def test_an_agents_warning_is_progress_and_no_part_of_its_answer(begin, version):
    _, task = begin("warn:Unknown model", "say:42", speaks=version)
    await task.end()
    assert task.text == "42" and "Unknown model" in [report.progress for report in task.reports]


async def test_what_comes_after_the_turns_end_is_kept(begin, version):
    late = ["sleep:0.1", "say:is ", "sleep:0.1", "say:42", "cost:0.5", "crash:"]
    _, task = begin("say:It ", "end", *late, speaks=version, late_output=60)
    assert (await task.end()).state == "completed"
    assert task.text == "It is 42" and spend(task) == [("completed", {"usd": "0.5"})]


async def test_a_message_that_goes_on_and_on_after_the_end_is_no_success(begin, monkeypatch):
    monkeypatch.setattr(turn, "_LATE_OUTPUT", 0)
    _, task = begin("end", "sleep:0.3", *["say:more", "sleep:0.1"] * 100, late_output=60)
    end = await task.end()
    assert end.state == "failed" and "still sending its message" in end.detail


async def test_a_confirmed_cancel_does_not_wait_for_late_output(begin):
    agent, task = begin("hang", late_output=3600)
    await agent.reached("hang")
    assert (await task.stop(grace=3600)).state == "canceled"


async def test_spend_is_the_turns_total_and_comes_with_its_end(begin, version, monkeypatch):
    monkeypatch.setattr(turn, "_SPEND_DELAY", 60)
    _, task = begin("context:90000", "tokens:700", f"cost:{0.1 + 0.2}", speaks=version)
    await task.end()
    assert spend(task) == [("completed", {"usd": "0.3", "tokens": 700})]


async def test_the_cost_of_a_turn_that_goes_on_is_reported_meanwhile(begin, monkeypatch):
    monkeypatch.setattr(turn, "_SPEND_DELAY", 0)
    _, task = begin("cost:0.25", "hang")
    await task.until(lambda: spend(task))
    assert spend(task) == [(None, {"usd": "0.25"})]


async def test_mcp_servers_reach_the_session_and_their_secrets_stay_out_of_its_output(
    begin, version, monkeypatch
):
    monkeypatch.setenv("TOKEN", "very-secret")
    servers = {
        "files": {"command": sys.executable, "args": ["-V"], "pass_env": ["TOKEN"]},
        "docs": {"url": "http://127.0.0.1:1/mcp", "headers": {"X-Team": "a"}, "token_env": "TOKEN"},
    }
    agent, task = begin("say:very-secret", speaks=version, mcp_servers=servers)
    await task.end()
    files, docs = agent.received("session/new")[0]["params"]["mcpServers"]
    assert files.pop("type", None) == (None if version == 1 else "stdio")
    env = [{"name": "TOKEN", "value": "very-secret"}]
    assert files == {"name": "files", "command": sys.executable, "args": ["-V"], "env": env}
    assert (docs["type"], docs["url"]) == ("http", "http://127.0.0.1:1/mcp")
    headers = {each["name"]: each["value"] for each in docs["headers"]}
    assert headers == {"X-Team": "a", "Authorization": "Bearer very-secret"}
    assert task.text == "[secret]" and "TOKEN" not in agent.events("started")[0]["env"]


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ({"url": "http://127.0.0.1:1"}, "takes no MCP server over http; remove mcp_servers.docs"),
        ({"command": "no-such-server"}, "'no-such-server' of its MCP server docs was not found"),
    ],
)
async def test_an_agent_is_not_prompted_without_its_mcp_server(begin, server, expected):
    agent, task = begin("--no-http-mcp", mcp_servers={"docs": server})
    assert expected in (await task.end()).detail
    assert agent.received("session/new") == []


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ({}, "either a command or a url"),
        ({"url": "localhost:1"}, "http or https URL"),
        ({"url": "http://a", "args": ["x"]}, "go with a command"),
        ({"command": "a", "token_env": "T"}, "go with a url"),
        ({"url": "http://a", "headers_env": {"X": "UNSET_1"}}, "mcp_servers.docs names UNSET_1"),
    ],
)
def test_a_bad_mcp_server_is_named(server, expected):
    with pytest.raises((ValidationError, ConfigError), match=expected):
        ACPSettings(acp=["x"], mcp_servers={"docs": server}).check()
