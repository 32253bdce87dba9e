"""A call in the context of an earlier one goes on with its session. Judged by the agent's log."""

from decimal import Decimal

import pytest

from countermand.testing import SimulatedACPAgent
from tests.after_stop.script import started
from tests.agents.acp.harness import Task, adapter, new_call
from tests.support.fleet import shown


async def turn(agent, folder, prompt, context="", **settings):
    task = Task(adapter(agent.command, **settings), new_call(folder, prompt, context_id=context))
    end = await task.end()
    await task.agent.aclose()
    assert end.state == "completed", end
    return task.text, end


def prompted_in(agent):
    return [each["params"]["sessionId"] for each in agent.received("session/prompt")]


@pytest.mark.parametrize(
    ("speaks", "manner", "method", "total", "spent"),
    [
        (1, "load", "session/load", 3, 1),
        (1, "load", "session/load", 0.5, 0.5),
        (1, "resume", "session/resume", 3, 3),
        (2, "load", "session/resume", 3, 1),
    ],
)
async def test_what_a_session_replays_is_neither_output_nor_spend(
    tmp_path, speaks, manner, method, total, spent
):
    agent = SimulatedACPAgent(tmp_path / "log", f"--version={speaks}", f"--reopen={manner}", "obey")
    _, first = await turn(agent, tmp_path, "say:old\ncost:2")
    text, second = await turn(agent, tmp_path, f"say:new\ncost:{total}", first.context_id)
    assert (text, second.usage.usd, second.context_id) == ("new", Decimal(spent), first.context_id)
    assert len(agent.received(method)) == len(agent.received("session/new")) == 1
    assert len(set(prompted_in(agent))) == 1


@pytest.mark.heavy
async def test_a_replay_that_follows_the_reply_is_waited_out(tmp_path):
    agent = SimulatedACPAgent(tmp_path / "log", "--version=1", "--reopen=load-late", "obey")
    _, first = await turn(agent, tmp_path, "say:old")
    assert (await turn(agent, tmp_path, "say:new", first.context_id, late_output=2))[0] == "new"


@pytest.mark.parametrize(
    ("offers", "context", "loads"),
    [([], None, 0), (["--reopen=load"], "acp-session:gone", 1), (["--reopen=load"], "latest", 0)],
)
async def test_any_other_context_gets_a_new_session(tmp_path, offers, context, loads):
    agent = SimulatedACPAgent(tmp_path / "log", "--version=1", *offers, "obey")
    _, first = await turn(agent, tmp_path, "say:old")
    text, second = await turn(agent, tmp_path, "say:new", context or first.context_id)
    assert text == "new" and second.context_id != first.context_id
    assert len(set(prompted_in(agent))) == 2 and len(agent.received("session/load")) == loads


@pytest.mark.heavy
async def test_a_resumed_run_prompts_the_session_that_was_cut_short(fleet, book, tmp_path):
    done = tmp_path / "done"
    agent = SimulatedACPAgent(tmp_path / "log", "--reopen=load", "say:hm", f"wait:{done}")
    fleet.config["agents"]["agent"] = {"acp": agent.command, "late_output": 0}
    old = await started(fleet, "task:long")
    await shown(old, lambda outcome: outcome.artifacts)
    await old.cancel()
    await old.outcome()
    done.touch()
    assert (await (await old.resume()).outcome()).result == ["hm"]
    first, second = prompted_in(agent)
    assert first == second
