"""Runs that delegate to the ACP adapters of Claude and Codex, offline, with a scripted model."""

import sys

import pytest

from countermand import Budget
from dev.interop.acp.offline import HERE, installed, offline, working_in
from dev.interop.environments import QUIET
from tests.agents.acp.plays import Job, coding
from tests.support.fleet import effects, shown, stops

# Each installs over 400 MB.
pytestmark = [pytest.mark.rare, pytest.mark.timeout(900)]

ANSWER = "The answer is 42."
PROGRAMS = {"claude": "claude-agent-acp", "codex": "codex-acp"}
KEYS = {"claude": "ANTHROPIC_API_KEY", "codex": "CODEX_API_KEY"}


@pytest.fixture(params=PROGRAMS)
def name(request):
    return request.param


@pytest.fixture
def work(tmp_path):
    (folder := tmp_path / "work").mkdir()
    yield folder
    assert working_in(folder) == []


@pytest.fixture
def hire(name, fleet, tap, tmp_path, monkeypatch):
    program = installed(name) / PROGRAMS[name]
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv(KEYS[name], "not-a-real-key")

    def hire(manner, **settings):
        fleet.config["agents"]["coder"] = {
            "acp": tap.around(offline(name, manner, program)),
            "env": QUIET | {"HOME": str(home)},
            "pass_env": [KEYS[name]],
            "start_timeout": 150,
            "cancel_timeout": 60,
            **settings,
        }

    return hire


def sent(tap):
    return [message.get("method") for message in tap.said_by("client")]


def said(outcome):
    return [(each.text, each.complete) for each in outcome.artifacts if each.text]


async def test_a_reply_is_whole_and_its_tokens_are_counted(
    fleet, hire, name, version, tap, work, tmp_path
):
    log = tmp_path / "mcp.log"
    clock = {"command": sys.executable, "args": [str(HERE / "peers/mcp_server.py")]}
    hire("finish", version=version, mcp_servers={"clock": clock | {"env": {"LOG": str(log)}}})
    outcome = await (await fleet.start(coding, Job(folder=work), budget="5")).outcome()
    assert (outcome.state, outcome.clean, outcome.result) == ("completed", True, ANSWER), outcome
    assert outcome.spend.tokens == 104
    assert "tools/list" in log.read_text().split()
    if name == "codex":
        assert {"authenticate", "auth/login"} & set(sent(tap))
        assert outcome.warnings == ["the budget did not cover coder: it reported no spend in usd"]
    else:
        assert outcome.spend.usd > 0 and outcome.warnings is None
    tap.validate("client", version)


async def test_a_turn_that_ends_over_budget_is_kept(fleet, hire, tap, work):
    hire("finish")
    run = await fleet.start(coding, Job(folder=work), budget=Budget(usd="0.00001", tokens=10))
    outcome = await run.outcome()
    assert (outcome.reason.code, outcome.clean) == ("budget-exceeded", True)
    assert [(child.state, child.stop) for child in outcome.children] == [("completed", None)]
    assert said(outcome) == [(ANSWER, True)] and "session/cancel" not in sent(tap)


async def test_a_cancel_is_confirmed_and_keeps_the_output_so_far(fleet, hire, version, work):
    hire("hold", version=version)
    run = await fleet.start(coding, Job(folder=work), grace=120)
    await shown(run, lambda now: now.settled or said(now) == [(ANSWER, False)])
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, stops(outcome)) == (True, {"coder": "confirmed"}), outcome
    assert said(outcome) == [(ANSWER, False)]


async def test_after_a_workers_restart_nothing_is_left_or_repeated(fleet, hire, tap, work):
    hire("hold")
    owner = await fleet.spawn("tests.agents.acp.plays")
    run = await fleet.start("coding", Job(folder=work))
    await shown(run, lambda now: now.settled or said(now) == [(ANSWER, False)])
    owner.kill()
    await fleet.serve(coding)
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean) == ("failed", True) and "worker was lost" in outcome.error
    assert effects(outcome) == {"prepare": "undone"} and said(outcome) == [(ANSWER, False)]
    assert sent(tap).count("session/prompt") == 1


async def test_with_no_key_the_error_says_what_to_do(fleet, hire, work):
    hire("finish", pass_env=[])
    outcome = await (await fleet.start(coding, Job(folder=work))).outcome()
    assert outcome.state == "failed" and "name its key in pass_env" in outcome.error, outcome
