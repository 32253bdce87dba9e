"""The command line as a user meets it."""

import asyncio
import json
import os
import pty
import signal
import subprocess
import sys
import uuid

import pytest

from countermand.testing import Behaviour
from tests.support.fleet import ROOT

pytestmark = pytest.mark.heavy

SERVED = "tests.support.served"
PURCHASE = f"{SERVED}:purchase"
LOCAL = {"TEMPORAL_ADDRESS": ""}


async def test_run_starts_its_own_temporal_and_cancels_on_ctrl_c(fleet, agent, bank):
    agent.behaviour = Behaviour(chunks=["\x1b[2J[bold]x"], then="wait")
    process = await fleet.process(
        *("run", PURCHASE, "--input", '["a"]', "--json"),
        env=LOCAL,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    err = b""
    while b"[bold]x" not in err:
        err += await process.stderr.readuntil()
    os.killpg(process.pid, signal.SIGINT)
    out, rest = await process.communicate()
    assert process.returncode == 0 and b"Local Temporal" in err and b"\x1b" not in err + rest
    assert (json.loads(out)["state"], json.loads(out)["clean"]) == ("canceled", True)
    assert bank.balance == 0 and not agent.working


async def test_run_draws_a_tree_on_a_terminal_and_takes_typed_answers(fleet, agent, bank):
    agent.behaviour = Behaviour(then="ask", question="Which \x1b]0;title\x07colour?")
    terminal, theirs = pty.openpty()
    process = await fleet.process(
        *("run", PURCHASE, "--input", '["a"]'),
        env={"TERM": "xterm", "COLUMNS": "120"},
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        start_new_session=True,
        preexec_fn=lambda: os.close(os.open(os.ttyname(0), os.O_RDWR)),
    )
    screen, reader = b"", asyncio.StreamReader()
    loop = asyncio.get_running_loop()
    loop.add_reader(terminal, lambda: reader.feed_data(os.read(terminal, 65536)))
    for cue in (b"colour?", b"artifacts"):
        while cue not in screen:
            screen += await asyncio.wait_for(reader.read(65536), 60)
        os.write(terminal, b"red\n" * (cue == b"colour?"))
    assert await process.wait() == 0
    loop.remove_reader(terminal)
    for descriptor in (terminal, theirs):
        os.close(descriptor)
    assert "├── ".encode() in screen and b"\x1b]0;" not in screen
    assert [entry.detail for entry in agent.entries("answered")] == ["red"]


async def test_start_show_and_cancel_work_on_a_served_run(fleet, agent, bank):
    agent.behaviour = Behaviour(then="wait")
    await fleet.serve(SERVED)
    wrong = await asyncio.gather(
        fleet.cli("start", "purchse"), fleet.cli("start", "purchase", "--input", "[1]")
    )
    assert [done.code for done in wrong] == [2, 2]
    assert "purchase" in wrong[0].err and "0: Input should be a valid string" in wrong[1].err
    started = await fleet.cli("start", "purchase", "--input", '["a"]', "--json")
    run = started.json["id"]
    await agent.wait_for("chunk", 3)
    shown = await fleet.cli("show", run)
    assert "Waiting on a (" in shown.out and f"countermand cancel {run}" in shown.out
    done = await fleet.cli("cancel", run, "--wait", "--reason", "mistake", "--json")
    assert (done.code, done.json["reason"]["code"], started.err) == (0, "mistake", "")
    assert len(agent.tasks) == 1 and bank.balance == 0


@pytest.mark.parametrize(
    ("arguments", "env", "code", "cause"),
    [
        (["run", "nowhere:x"], {}, 2, "no module 'nowhere'"),
        (["run", f"{SERVED}:x"], {}, 2, "it has: purchase"),
        (["run", PURCHASE, "--input", "{"], {}, 2, "--input is not JSON"),
        (["run", PURCHASE, "--input", "7"], {}, 2, "invalid input for purchase"),
        (["run", PURCHASE, "--cancel-after", "soon"], {}, 2, "not a duration"),
        (["worker", SERVED], {"TOKEN": ""}, 2, ":5: agents.agent.token_env: the variable TOKEN"),
        (["show", "nobody"], {}, 1, "no run with the id 'nobody'"),
        (["show", "x"], {"TEMPORAL_ADDRESS": "127.0.0.1:1"}, 1, "cannot reach Temporal"),
        (["show", "x"], {"TEMPORAL_NAMESPACE": "other"}, 2, "TEMPORAL_NAMESPACE"),
        (["show", "x"], {"COUNTERMAND_CONFIG": "gone.yaml"}, 2, "gone.yaml: No such file"),
    ],
)
async def test_bad_input_gets_one_line_that_names_the_cause(fleet, arguments, env, code, cause):
    fleet.config["agents"]["agent"]["token_env"] = "TOKEN"
    done = await fleet.cli(*arguments, "--json", env={"TOKEN": "x"} | env)
    assert (done.code, done.err.count("\n")) == (code, 1), done.err
    assert cause in done.err and cause in done.json["error"]


def test_help_imports_neither_temporal_nor_pydantic():
    program = "import sys, countermand.cli.app; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert "typer" in done.stdout.split()
    assert not {"temporalio", "pydantic", "httpx"} & set(done.stdout.split())


async def test_a_cancel_imports_nothing_that_only_a_worker_or_a_display_needs(fleet):
    traced = {"PYTHONPROFILEIMPORTTIME": "1"}
    done = await fleet.cli("cancel", f"unused-{uuid.uuid4().hex}", "--before-start", env=traced)
    imported = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert done.out == "accepted\n" and "temporalio.client" in imported
    heavy = {"temporalio.worker", "structlog", "rich", "aiohttp", "httpx", "cryptography", "psutil"}
    heavy |= {"jsonschema", "countermand.saga.run", "countermand.agents.runtime"}
    assert not heavy & imported


def test_a_client_logs_an_error_in_our_format_and_masks_secrets():
    program = (
        "import logging; from countermand.worker import logs; logs.configure_for_a_client();"
        "logging.warning('passed over'); logging.error('refused sk-0123456789abcdefghij')"
    )
    env = os.environ | {"API_KEY": "sk-0123456789abcdefghij", "COUNTERMAND_LOG_FORMAT": "json"}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
    assert json.loads(done.stderr)["event"] == "refused [secret]"


@pytest.mark.parametrize(
    ("demo", "ending"),
    [
        ("research", "in the folder: 0."),
        pytest.param("trip", "0 after.", marks=pytest.mark.rare),
        pytest.param("supervisor", "0 after.", marks=pytest.mark.rare),
        pytest.param(
            "resume", "hold, void. Balance: 640 before the undo, 0 after.", marks=pytest.mark.rare
        ),
    ],
)
def test_the_demos_end_clean(demo, ending, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    command = [sys.executable, "-m", f"dev.demos.{demo}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "canceled  clean" in done.stdout and done.stdout.rstrip().endswith(ending)
