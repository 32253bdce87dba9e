"""Countermand as the client of Gemini CLI, which runs offline against a mock model."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from dev.interop.environments import QUIET, node_environment
from tests.agents.acp.harness import Task, adapter, new_call

HERE = Path(__file__).parent
ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]


@pytest.fixture(scope="session")
def gemini():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("Gemini CLI is run only in a network namespace, which needs `unshare --user`")
    return node_environment("acp-gemini", HERE / "pins/gemini/package.json")


@pytest.fixture
async def begin(gemini, tap, tmp_path):
    (work := tmp_path / "work").mkdir()
    tasks = []

    def begin(shell_command, permissions):
        launcher = [sys.executable, str(HERE / "peers/offline_gemini.py"), shell_command]
        command = [*ISOLATED, *launcher, str(gemini / "node_modules/.bin/gemini")]
        env = QUIET | {"HOME": str(tmp_path / "home")}
        agent = adapter(tap.around(command), env=env, permissions=permissions, start_timeout=150)
        tasks.append(Task(agent, new_call(work, "Run it.")))
        return tasks[-1], work

    yield begin
    for task in tasks:
        await task.agent.aclose()
    assert working_in(work) == []
    tap.validate("client", 1)


def working_in(folder):
    everyone = psutil.process_iter(["cwd", "name"])
    return [process.info["name"] for process in everyone if process.info["cwd"] == str(folder)]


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
