"""Countermand as the client of Gemini CLI, which runs offline against a mock model."""

import pytest

from dev.interop.acp.offline import installed, offline, working_in
from dev.interop.environments import QUIET
from tests.agents.acp.harness import Task, adapter, new_call


@pytest.fixture(scope="session")
def gemini():
    return installed("gemini") / "gemini"


@pytest.fixture
async def begin(gemini, tap, tmp_path):
    (work := tmp_path / "work").mkdir()
    tasks = []

    def begin(shell_command, permissions):
        command = offline("gemini", shell_command, gemini)
        env = QUIET | {"HOME": str(tmp_path / "home")}
        agent = adapter(tap.around(command), env=env, permissions=permissions, start_timeout=150)
        tasks.append(Task(agent, new_call(work, "Run it.")))
        return tasks[-1], work

    yield begin
    for task in tasks:
        await task.agent.aclose()
    assert working_in(work) == []
    tap.validate("client", 1)


async def test_a_turn_with_a_shell_tool_completes(begin):
    task, work = begin("touch made", "allow")
    assert (await task.end()).state == "completed"
    assert task.text == "Starting. Done." and (work / "made").exists()
    assert task.artifacts["tool-1"].parts[-1].data["status"] == "completed"


async def test_a_cancel_during_a_shell_tool_is_confirmed_and_leaves_nothing(begin, tap):
    task, work = begin("setsid tail -f /dev/null & sleep 600", "allow")
    await task.until(lambda: {"sleep", "tail"} <= set(working_in(work)))
    end = await task.stop()
    assert working_in(work) == []
    assert (end.state, end.killed, end.detail) == ("canceled", False, None)
    results = [message.get("result", {}) for message in tap.said_by("agent")]
    assert [result["stopReason"] for result in results if "stopReason" in result] == ["cancelled"]


async def test_a_cancel_with_a_permission_pending_runs_nothing(begin):
    task, work = begin("touch made", "ask")
    assert "touch made" in (await task.question()).detail
    end = await task.stop()
    assert (end.state, end.killed) == ("canceled", False)
    assert not (work / "made").exists()
