"""`countermand acp` in a process of its own."""

import signal
import subprocess
import sys

import pytest

from tests.agents.acp.editor import Editor
from tests.agents.acp.harness import Task, adapter, new_call
from tests.agents.acp.plays import errand
from tests.support.fleet import ROOT

pytestmark = pytest.mark.heavy

TARGET = "tests.agents.acp.plays:errand"


@pytest.mark.rare
async def test_stdout_is_the_protocols_and_sigterm_cancels_and_reports(
    fleet, book, agent, tmp_path
):
    noisy = "import os; print('hello'); os.write(1, b'there')\n"
    noisy += "from tests.agents.acp.plays import errand"
    (tmp_path / "noisy.py").write_text(noisy)
    process = await fleet.process("acp", "noisy:errand", cwd=tmp_path, stdin=subprocess.PIPE)
    await fleet.serve(errand)
    editor = await Editor(process.stdout, process.stdin, 2).open()
    editor.prompt("wait")
    held = editor.prompt("next")
    await editor.until(lambda: "chunk 3" in editor.text)
    process.send_signal(signal.SIGTERM)
    assert await process.wait() == 0
    await editor.listening
    assert [ending["stopReason"] for ending in editor.endings] == ["cancelled"]
    assert [each["error"]["code"] for each in editor.responses(held)] == [-32800]
    assert book.log == ["+book", "-book"] and not agent.working


async def test_a_countermand_that_calls_another_learns_that_it_is_not_clean(fleet, book, agent):
    await fleet.serve(errand)
    book.failing.add("-book")
    command = [sys.executable, "-m", "countermand", "acp", TARGET]
    names = ("TEMPORAL_", "COUNTERMAND_")
    env = {name: value for name, value in fleet.environment.items() if name.startswith(names)}
    outer = adapter(command, env=env, cancel_timeout=60)
    task = Task(outer, new_call(ROOT, "wait"))
    await task.until(lambda: "chunk 3" in task.text)
    end = await task.stop(grace=120)
    await outer.aclose()
    assert (end.state, end.killed) == ("canceled", False) and "is not clean" in end.unclean
    assert book.undos["book"].reason.by == "tester" and not agent.working


async def test_killing_an_agent_whose_work_outlives_it_is_not_clean(begin):
    simulated, task = begin("--durable", "--on-cancel", "exit", "hang")
    await simulated.reached("hang")
    end = await task.stop()
    assert end.killed and "goes on without its process" in end.unclean


def test_a_missing_extra_is_named_in_one_line():
    program = "import sys; sys.modules['acp'] = None; from countermand.cli import main; main()"
    command = [sys.executable, "-c", program, "acp", TARGET]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "error: this command needs the acp extra: install countermand[acp]\n"
