"""What is left, and what is claimed, when the process that holds an agent is lost."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

from countermand.agents.acp import turn
from countermand.agents.processes import exit_records, reaper
from countermand.testing.acp import SimulatedACPAgent
from tests.agents.acp.harness import Task, adapter, collect, new_call, stop_call, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")

HOLDER = """
import asyncio, sys
from countermand.model.calls import Call
from tests.agents.acp.harness import Task, adapter, collect
asyncio.run(collect(adapter(sys.argv[2:]).start(Call.model_validate_json(sys.argv[1]))))
"""


@pytest.fixture
async def held(tmp_path, request):
    """A stubborn agent with a daemon, started by a worker in another process."""
    agent = SimulatedACPAgent(tmp_path / "log", "--stubborn", "daemon:out.txt", "hang")
    call = new_call(tmp_path)
    command = [sys.executable, "-c", HOLDER, call.model_dump_json(), *agent.command]
    with subprocess.Popen(command, cwd=request.config.rootpath, start_new_session=True) as worker:
        try:
            await agent.reached("hang")
            assert len(agent.alive()) == 2
            yield agent, call, worker
        finally:
            worker.kill()


async def test_sigkill_of_the_worker_leaves_nothing_and_another_worker_can_tell(held):
    agent, call, worker = held
    os.killpg(worker.pid, signal.SIGKILL)
    await until(lambda: not agent.alive())
    other = adapter(agent.command)
    [end] = await collect(other.watch(call))
    assert (end.state, end.killed) == ("failed", True) and "not repeated" in end.detail
    for task_id in (call.key, None):
        [end] = await collect(other.stop(stop_call(call, task_id=task_id)))
        assert (end.state, end.killed) == ("canceled", True)
    [again] = await collect(other.start(call))
    assert again.fault and len(agent.received("session/prompt")) == 1


async def test_the_agent_of_a_frozen_worker_is_killed_by_another_worker(held):
    agent, call, worker = held
    worker.send_signal(signal.SIGSTOP)
    other = adapter(agent.command)
    [unknown] = await collect(other.stop(stop_call(call, task_id=None)))
    assert unknown.obstacle.startswith("send lost") and len(agent.alive()) == 2
    assert (await collect(other.stop(stop_call(call))))[-1].killed
    assert agent.alive() == []


async def test_a_resend_waits_for_the_first_tree_and_spends_its_receipt(held):
    agent, call, worker = held
    worker.kill()
    other = adapter(agent.command, lost_send="resend")
    [end] = await collect(other.watch(call))
    assert end.state == "resend" and agent.alive() == []
    # The second attempt may be alive on another host.
    [report] = await collect(other.stop(stop_call(call)))
    assert report.state is None and report.obstacle.startswith("unreachable")


async def test_a_worker_on_another_host_claims_nothing(begin, tmp_path, monkeypatch):
    agent, task = begin("hang")
    await agent.reached("hang")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    other = adapter(agent.command, lost_send="resend")
    [watched] = await collect(other.watch(task.call))
    [stopped] = await collect(other.stop(stop_call(task.call)))
    assert watched.fault and stopped.obstacle.startswith("unreachable")
    assert watched.state is None and stopped.state is None


async def test_nothing_is_claimed_when_the_reaper_itself_is_killed(begin):
    agent, task = begin("daemon:out.txt", "hang")
    await agent.reached("hang")
    daemon = psutil.Process(agent.events("spawned")[0]["pid"])
    try:
        psutil.Process(agent.events("started")[0]["pid"]).parent().kill()
        end = await task.end()
        assert end.state is None and "may be left" in end.fault
        last = await task.stop(grace=0.1)
        assert last.state is None and last.obstacle.startswith("unreachable")
        assert daemon.pid in agent.alive()
    finally:
        daemon.kill()
        await until(lambda: not agent.alive())


@pytest.fixture
def no_subreaper(tmp_path, monkeypatch):
    if not os.path.exists("/bin/ps"):
        pytest.skip("needs ps")
    script = tmp_path / "reaper.py"
    script.write_text(
        f"import runpy, sys; code = runpy.run_path({reaper.__file__!r})['main']\n"
        "code.__globals__['_LINUX'] = False; code()"
    )
    monkeypatch.setattr(reaper, "__file__", str(script))


@pytest.mark.heavy
async def test_without_a_subreaper_a_daemon_out_of_reach_is_not_taken_for_gone(
    tmp_path, no_subreaper, monkeypatch
):
    monkeypatch.setattr(turn, "KILL", 0.5)
    hides = f"import os; os.setsid(); os.execve({shutil.which('sleep')!r}, ['sleep', '600'], {{}})"
    script = '("$1" -S -c "$0" & echo $! > daemon); shift; exec "$@"'
    agent = SimulatedACPAgent(tmp_path / "log", "wait:go")
    shell = ["/bin/sh", "-c", script, hides, sys.executable]
    task = Task(adapter([*shell, *agent.command]), new_call(tmp_path))
    await until(lambda: agent.events("step"))
    daemon = psutil.Process(int((tmp_path / "daemon").read_text()))
    try:
        await until(lambda: daemon.name() == "sleep")
        (tmp_path / "go").touch()
        end = await task.end()
    finally:
        daemon.kill()
    assert (end.state, end.fault) == (None, "some of the agent's processes could not be killed")
    assert (await task.stop()).killed


async def test_without_a_subreaper_groups_and_daemons_are_still_ended(tmp_path, no_subreaper):
    agent = SimulatedACPAgent(tmp_path / "log", "daemon:written")
    shell = ["/bin/sh", "-c", 'trap "" TERM; sleep 600 & echo $! > child; exec "$@"', "sh"]
    reports = await collect(adapter([*shell, *agent.command]).start(new_call(tmp_path)))
    for pid in (left := agent.alive()):
        os.kill(pid, signal.SIGKILL)
    assert (reports[-1].state, left) == ("completed", [])
    child = int((tmp_path / "child").read_text())
    assert child not in [
        p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"
    ]


def test_receipts_are_not_trusted_in_a_folder_that_others_can_write(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    exit_records.ExitRecord("key").folder.parent.chmod(0o777)
    with pytest.raises(PermissionError, match="of this user alone"):
        exit_records.ExitRecord("key")


def test_only_old_receipts_of_dead_trees_are_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    live, fresh, old = all_three = [
        exit_records.ExitRecord(key) for key in ("live", "fresh", "old")
    ]
    for receipt in all_three:
        receipt.claim()
    fresh.mark_gone()
    old.mark_gone()
    for path in (live.folder, old.folder / reaper.GONE):
        os.utime(path, (time.time() - 8 * 86400,) * 2)
    exit_records.prune()
    assert [receipt.claimed for receipt in all_three] == [True, True, False]
