"""Other people's MCP servers in whole runs, judged by their own logs and files."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from countermand import Saga, delegation
from tests.agents.mcp.servers import Served, call, is_alive, over_http, tool
from tests.support.fleet import shown, stops

PEERS = Path(__file__).with_name("peers")


@pytest.fixture
async def serve(fleet, python, quiet, tmp_path):
    commands = {
        "fastmcp": [str(python), str(PEERS / "fast.py")],
        "typescript": ["node", str(PEERS / "server.cjs")],
    }
    async with contextlib.AsyncExitStack() as stack:

        async def serve(server, transport):
            log = tmp_path / "log"
            served = Served(log, {"mcp": [*commands[server], str(log)], "env": quiet})
            if transport == "http":
                served = await stack.enter_async_context(over_http(commands[server], log, quiet))
            fleet.config["agents"]["server"] = {**served.settings, "cancel_timeout": 3}
            return served

        yield serve


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("server", ["fastmcp", "typescript"])
async def test_a_call_and_a_task_complete_and_are_cancelled(fleet, serve, server, transport):
    served = await serve(server, transport)
    for name in ("work", "job"):
        run = await fleet.start(call, tool(name, name="quick", seconds=0.1))
        outcome = await run.outcome()
        assert (outcome.error, outcome.result["text"]) == (None, "worked")

        run = await fleet.start(call, tool(name, name=name), grace=600)
        process = await served.reached("start", name)
        await run.cancel()
        outcome = await run.outcome()
        if transport == "stdio":
            assert outcome.clean and not is_alive(process)
        else:
            await served.reached("stop", name)
            assert stops(outcome) == {"server": "confirmed" if name == "job" else "unconfirmed"}


async def test_another_worker_takes_over_a_task_and_can_cancel_it(fleet, serve):
    served = await serve("fastmcp", "http")
    worker = await fleet.spawn("tests.agents.mcp.servers")
    client = await fleet.client()
    # A server's first task is slow to begin, and one that is named late cannot be taken over.
    await (await client.start(call, tool("job", name="first", seconds=0.1))).outcome()
    run = await client.start(call, tool("job", name="it"), grace=60)
    await served.reached("start", "it")
    await shown(run, lambda outcome: outcome.children and outcome.children[0].task_id)
    worker.kill()
    await fleet.serve(call)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, stops(outcome)) == (True, {"server": "confirmed"})
    await served.reached("stop", "it")
    assert served.names("start") == ["first", "it"]


@delegation
async def stage(saga: Saga, folder: str) -> None:
    draft, final = f"{folder}/draft.txt", f"{folder}/final.txt"
    await saga.delegate(
        "files",
        tool("move_file", source=draft, destination=final),
        undo=tool("move_file", source=final, destination=draft),
    )
    await saga.delegate(
        "git",
        tool("git_add", repo_path=folder, files=["final.txt"]),
        undo=tool("git_reset", repo_path=folder),
    )
    await saga.approve("Commit?")


async def test_the_reference_servers_changes_are_undone(fleet, python, modules, tmp_path):
    def git(*arguments):
        return subprocess.check_output(["git", "-C", folder, *arguments], text=True)

    (folder := tmp_path / "repo").mkdir()
    (folder / "draft.txt").write_text("words")
    git("init", "-q")
    git("-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "--allow-empty", "-m", "1")
    fleet.config["agents"] |= {
        "git": {"mcp": [str(python.with_name("mcp-server-git"))]},
        "files": {"mcp": [str(modules / ".bin/mcp-server-filesystem"), str(folder)]},
    }
    run = await fleet.start(stage, str(folder))
    await shown(run, lambda outcome: outcome.questions)
    assert git("status", "--porcelain") == "A  final.txt\n"
    await run.cancel()
    assert (await run.outcome()).clean
    assert git("status", "--porcelain") == "?? draft.txt\n"
