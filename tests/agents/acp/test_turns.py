"""Turns that nobody stops: negotiation, output, and agents that misbehave."""

import json
import os
import re
import sys

import psutil
import pytest
from pydantic import ValidationError

from countermand.agents.acp import turn
from countermand.agents.acp.settings import ACPSettings
from countermand.model.errors import ConfigError
from countermand.model.values import Part
from countermand.testing.acp import SimulatedACPAgent
from tests.agents.acp.harness import Task, adapter, collect, new_call, until


def update(kind, **fields):
    return "update:" + json.dumps({"sessionUpdate": kind, **fields})


def text(words):
    return {"type": "text", "text": words}


async def test_text_tool_calls_diffs_and_usage_are_collected(begin, version, tmp_path):
    agent, task = begin("say:one ", "write:a.txt=new", "cost:0.25", "echo", speaks=version)
    assert (await task.end()).state == "completed"
    assert task.text == "one hello"
    assert task.artifacts["tool-1"].parts[-1].data["status"] == "completed"
    assert str(tmp_path / "a.txt") in json.dumps(task.artifacts["diff-1"].parts[0].data)
    usage = [report.usage for report in task.reports if report.usage][-1]
    assert usage.plain() == {"usd": "0.25", "tokens": 1000}
    assert len(agent.received("session/close")) == 1


async def test_the_prompt_waits_until_the_first_report_is_taken(tmp_path):
    agent = SimulatedACPAgent(tmp_path / "log")
    call = new_call(tmp_path)
    reports = adapter(agent.command).start(call)
    first = await anext(reports)
    assert (first.task_id, first.state) == (call.key, "working")
    assert first.held and first.local and first.streaming
    await until(lambda: len(agent.events("sent")) == 2)
    await reports.aclose()
    assert agent.received("session/prompt") == []
    assert agent.alive() == []


async def test_a_finish_is_reported_only_when_what_the_agent_left_is_dead(begin):
    agent, task = begin("daemon:out.txt")
    end = await task.end()
    assert agent.events("spawned") and agent.alive() == []
    assert (end.state, end.killed) == ("completed", False)


@pytest.mark.parametrize(("switch", "processes"), [("--refuse-newer", 2), ("--repeat-version", 1)])
async def test_an_older_agent_that_negotiates_badly_is_prompted_once(begin, switch, processes):
    agent, task = begin(switch)
    assert (await task.end()).state == "completed"
    assert len(agent.events("started")) == processes
    assert len(agent.received("session/prompt")) == 1


async def test_a_configured_version_is_the_only_one_used(begin):
    agent, task = begin(version=1)
    assert (await task.end()).state == "completed"
    assert [m["params"]["protocolVersion"] for m in agent.received("initialize")] == [1]
    agent, task = begin(speaks=1, version=2)
    assert "speaks version 1" in (await task.end()).detail
    assert agent.received("session/prompt") == []


@pytest.mark.parametrize(
    "switches", [["--reply-last"], ["--no-echo"], ["--warm-up"], ["--reply-last", "--no-echo"]]
)
async def test_a_v2_turn_ends_at_its_own_idle_and_no_other(begin, switches, monkeypatch, tmp_path):
    monkeypatch.setattr(turn, "_EARLY_IDLE", 0.05 if len(switches) == 2 else 60)
    agent, task = begin(*switches, "wait:go", "say:done", speaks=2)
    await agent.reached("wait")
    (tmp_path / "go").touch()
    assert (await task.end()).state == "completed"
    assert task.text == "done"


async def test_v2_replacements_and_terminals_are_kept_once(begin):
    _, task = begin(
        "say:draft",
        update("agent_message", messageId="reply", content=[text("final")]),
        update("agent_message_chunk", messageId="next", content=text(" word")),
        update("agent_thought_chunk", messageId="thought", content=text("hmm")),
        update("tool_call_update", toolCallId="t", title="Run"),
        update("tool_call_content_chunk", toolCallId="t", content={"type": "terminal"}),
        update("terminal_output_chunk", terminalId="x", data="b2s="),
        update("of_a_later_version"),
        speaks=2,
    )
    await task.end()
    assert task.text == "final word"
    assert [part.data for part in task.artifacts["tool-1"].parts] == [
        {"type": "terminal"},
        {"toolCallId": "t", "title": "Run"},
    ]
    assert task.artifacts["terminal-1"].parts[0].data == {"output": "ok"}


async def test_output_that_json_cannot_carry_is_made_fit(begin):
    deep = json.loads("[" * 400 + "]" * 400)
    _, task = begin(
        update("agent_message_chunk", content=text("a\ud800b")),
        update("tool_call", toolCallId="t", rawInput={"n": float("nan"), "deep": deep}),
        update("usage_update", used=-1, cost={"amount": float("inf"), "currency": "USD"}),
        update("usage_update", used="many", cost={"amount": 3, "currency": "EUR"}),
        update("agent_message_chunk", content=7),
        update("tool_call_update", toolCallId=[], content="x", title=5),
        speaks=1,
    )
    assert (await task.end()).state == "completed"
    assert task.text == "a?b"
    assert not any(report.usage for report in task.reports)


@pytest.mark.parametrize(
    ("speaks", "reason"), [(1, "cancelled"), (1, "-32800"), (2, "cancelled"), (2, "-32800")]
)
async def test_a_cancellation_that_we_did_not_ask_for_is_the_agents_own(begin, speaks, reason):
    late = ["--reply-last"] if reason == "-32800" else []
    _, task = begin(*late, "say:half", f"stop:{reason}", speaks=speaks)
    end = await task.end()
    assert (end.state, end.killed, task.text) == ("canceled", False, "half")
    assert "cancelled its own work" in end.detail and reason in end.detail


@pytest.mark.parametrize("reason", ["max_tokens", "error"])
async def test_a_turn_that_was_cut_short_is_no_success(begin, version, reason):
    _, task = begin(f"stop:{reason}", speaks=version)
    assert (await task.end()).state == "failed"


async def test_the_first_of_two_stop_reasons_counts(begin, version):
    _, task = begin("report:cancelled", "stop:end_turn", speaks=version)
    await task.end()
    assert task.states == ["working", "canceled"]


async def test_a_flood_of_stderr_and_a_banner_do_no_harm(begin):
    _, task = begin("flood:5000000", "print:Welcome!", "say:done")
    assert (await task.end()).state == "completed"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["daemon:out.txt", "flood:999999", "crash:out of cheese"], "status 3.*out of cheese"),
        (["print:Traceback", "crash:"], "status 3.*not JSON-RPC: 'Traceback'"),
        (['print:{"jsonrpc": "2.0", "meth', "say:rest"], "not JSON-RPC"),
        (["--needs-login"], "Authentication required.*pass_env"),
        (["no-such-step"], "status 2.*no step"),
    ],
)
async def test_a_broken_agent_fails_with_its_cause(begin, arguments, expected):
    agent, task = begin(*arguments)
    end = await task.end()
    assert end.state == "failed" and agent.alive() == []
    assert re.search(expected, end.detail), end.detail
    assert "\n" not in end.detail and len(end.detail) < 1000


async def test_an_agent_that_never_answers_times_out(begin):
    _, task = begin("--mute", start_timeout="200ms")
    assert "did not answer initialize" in (await task.end()).detail


async def test_a_program_that_cannot_be_executed_fails_with_its_cause(tmp_path):
    (program := tmp_path / "agent").write_text("#!/no/such/interpreter\n")
    program.chmod(0o755)
    end = await Task(adapter([str(program)]), new_call(tmp_path)).end()
    assert end.state == "failed" and "could not be started" in end.detail


async def test_what_cannot_work_is_refused_before_anything_starts(tmp_path):
    agent = SimulatedACPAgent(tmp_path / "log")
    missing = adapter(["no-such-agent"])
    assert "'no-such-agent' was not found" in (await missing.prepare()).detail
    for coder, call, expected in [
        (missing, new_call(tmp_path), "was not found"),
        (adapter(agent.command), new_call(tmp_path / "nowhere"), "is not a folder"),
        (adapter(agent.command), new_call(tmp_path, on_cancel="detach"), "cannot be detached"),
    ]:
        [report] = await collect(coder.start(call))
        assert report.state == "unsent" and expected in report.detail
    assert agent.events() == []


async def test_data_goes_as_json_and_a_file_only_to_an_agent_that_takes_files(begin):
    _, task = begin(prompt={"fix": [1]})
    await task.end()
    assert json.loads(task.text) == {"fix": [1]}
    agent, task = begin(prompt=Part.file(b"x", "a.bin"))
    assert "takes no files" in (await task.end()).detail
    assert agent.received("session/prompt") == []


async def test_the_agent_gets_only_the_named_variables_and_cannot_leak_them(begin, monkeypatch):
    monkeypatch.setenv("CODER_KEY", "sk-very-secret")
    monkeypatch.setenv("OTHER_KEY", "not for the agent")
    settings = {"pass_env": ["CODER_KEY"], "env": {"MODE": "fast", "HOME": None}}
    agent, task = begin("reveal:MODE", "reveal:CODER_KEY", "crash:", **settings)
    end = await task.end()
    # Python sets LC_CTYPE for itself.
    assert set(agent.events("started")[0]["env"]) - {"LC_CTYPE"} == {"PATH", "CODER_KEY", "MODE"}
    assert task.text == "fast[secret]" and "[secret]" in end.detail


def test_a_bad_config_is_named():
    with pytest.raises(ConfigError, match="pass_env names NOT_SET_ANYWHERE"):
        ACPSettings(acp=["x"], pass_env=["NOT_SET_ANYWHERE"]).check()
    with pytest.raises(ValidationError, match="as a list"):
        ACPSettings(acp="gemini --acp")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_finished_tasks_leave_no_pipes_and_no_processes(begin):
    def pipes():
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return {link for link in links if "pipe:" in link}

    before, children = pipes(), set(psutil.Process().children())
    for _, task in [begin(), begin("crash:"), begin("--refuse-newer")]:
        await task.end()
    await until(lambda: pipes() <= before and set(psutil.Process().children()) <= children)
