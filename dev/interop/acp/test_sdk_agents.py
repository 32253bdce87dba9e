"""Countermand as the client of agents that are written on the official SDKs."""

from dev.interop.environments import QUIET
from tests.agents.acp.harness import Task, adapter, new_call


def begin(peer, tap, tmp_path, prompt, **settings):
    agent = adapter(tap.around(peer("agent")), env=QUIET, **settings)
    return Task(agent, new_call(tmp_path, prompt))


async def test_the_version_is_negotiated_and_a_turn_completes(peer, version, tap, tmp_path):
    task = begin(peer, tap, tmp_path, "work")
    await task.answer(await task.question(), "deny")
    assert (await task.end()).state == "completed"
    assert task.text == "thinking halt"
    assert tap.said_by("agent")[0]["result"]["protocolVersion"] == version
    tap.validate("client", version)


async def test_a_cancel_mid_turn_arrives_with_its_reason(peer, version, tap, tmp_path):
    task = begin(peer, tap, tmp_path, "hang", permissions="allow", version=version)
    await task.until(lambda: task.text == "thinking go")
    end = await task.stop()
    await task.end()
    assert (end.state, end.killed, end.detail) == ("canceled", False, None)
    assert task.text == "thinking go (client-requested)"
    tap.validate("client", version)


async def test_a_cancel_frees_a_turn_that_waits_for_permission(peer, version, tap, tmp_path):
    task = begin(peer, tap, tmp_path, "hang")
    await task.question()
    end = await task.stop()
    await task.end()
    assert (end.state, end.killed, end.detail) == ("canceled", False, None)
    assert "cancelled" in task.text
    tap.validate("client", version)
