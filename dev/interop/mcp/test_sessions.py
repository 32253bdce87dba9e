"""Two runs at once on other people's servers, with a cancel in each, judged by files and state."""

import asyncio
import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from starlette.responses import HTMLResponse

from countermand import Saga, delegation
from countermand.testing.loopback import Loopback
from dev.interop.environments import python_environment
from tests.agents.mcp.servers import tool
from tests.support.fleet import eventually, shown, stops


@delegation
async def work(saga: Saga, calls: list[dict]) -> None:
    for each in calls:
        await saga.delegate("server", each["do"], undo=each.get("undo"), name=each.get("name"))
    await saga.approve("Keep it?")


def processes_of(folder):
    """Those whose command names the test's folder."""
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if str(folder) in " ".join(each.info["cmdline"] or ())]


@pytest.fixture
def paste(fleet, quiet):
    """Give the server as a host's list has it."""

    def paste(command, *args, **env):
        entry = {"command": str(command), "args": [*map(str, args)], "env": quiet | env}
        fleet.config["mcpServers"] = {"server": entry | {"spares": 0}}

    return paste


async def cancel_each(fleet, calls, state):
    """`calls` gives a run's calls from its name, and `state` the names that have left a mark."""
    runs = {}
    for name in "ab":
        runs[name] = await fleet.start(work, calls(name))
        await shown(runs[name], lambda outcome: outcome.questions)
    assert state() == {"a", "b"}
    for name, left in [("a", {"b"}), ("b", set())]:
        await runs[name].cancel()
        assert (await runs[name].outcome()).clean and state() == left


async def test_filesystem(fleet, paste, modules, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name in ("a.draft", "b.draft", "c.draft", "c.older"):
        (folder / name).write_text(name)
    paste(modules / ".bin/mcp-server-filesystem", folder)

    def move(name, to="final", draft="draft"):
        old, new = f"{folder}/{name}.{draft}", f"{folder}/{name}.{to}"
        do, undo = (tool("move_file", source=x, destination=y) for x, y in [(old, new), (new, old)])
        return [{"do": do, "undo": undo}]

    await cancel_each(fleet, move, lambda: {path.stem for path in folder.glob("*.final")})
    refused = await (await fleet.start(work, move("c", "older", "missing"))).outcome()
    assert (refused.state, refused.children[0].effect) == ("failed", "unknown")
    assert (folder / "c.older").read_text() == "c.older"
    await eventually(lambda: not processes_of(folder))


async def test_git(fleet, paste, python, tmp_path):
    def git(name, *arguments):
        return subprocess.check_output(["git", "-C", tmp_path / name, *arguments], text=True)

    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("words")
        git(name, "init", "-q")
        git(name, "-c", "user.name=t", "-c", "user.email=t@t", "commit", "--allow-empty", "-m1")
    paste(python.with_name("mcp-server-git"))

    def stage(name):
        repo = {"repo_path": str(tmp_path / name)}
        return [
            {"do": tool("git_add", files=["notes.txt"], **repo), "undo": tool("git_reset", **repo)}
        ]

    await cancel_each(fleet, stage, lambda: {n for n in "ab" if git(n, "diff", "--cached")})


@pytest.mark.rare
async def test_sqlite(fleet, paste, tmp_path):
    python = python_environment("mcp-sqlite", Path(__file__).with_name("pins") / "sqlite.txt")
    paste(python.with_name("mcp-server-sqlite"), "--db-path", file := tmp_path / "db")

    def query(text):
        with closing(sqlite3.connect(file)) as database:
            return {name for [name] in database.execute(text)}

    def insert(name):
        do = tool("write_query", query=f"INSERT INTO guests VALUES ('{name}')")
        return [
            {
                "do": do,
                "undo": tool("write_query", query=f"DELETE FROM guests WHERE name = '{name}'"),
            }
        ]

    query("CREATE TABLE guests (name TEXT)")
    await cancel_each(fleet, insert, lambda: query("SELECT name FROM guests"))
    await eventually(lambda: not processes_of(file))


async def test_memory(fleet, paste, modules, tmp_path):
    file = tmp_path / "memory.jsonl"
    paste(modules / ".bin/mcp-server-memory", MEMORY_FILE_PATH=str(file))

    def remember(name):
        entity = {"name": name, "entityType": "guest", "observations": []}
        undo = tool("delete_entities", entityNames=[name])
        return [{"do": tool("create_entities", entities=[entity]), "undo": undo}]

    def names():
        return {json.loads(line)["name"] for line in file.read_text().splitlines() if line}

    await cancel_each(fleet, remember, names)


PAGE = """<script>
  const cart = new Set();
  const tell = (what) => fetch(`/tell?${location.search.slice(1)}=${what}`).then(() => 0);
  const add = (item) => tell([...cart.add(item)]);
  const remove = (item) => tell((cart.delete(item), [...cart]));
</script>"""
OFFLINE = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-first-run"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.mark.rare
async def test_playwright(fleet, paste, modules, tmp_path):
    """The cart is in the page's memory alone, and the page tells the site of each change."""
    told = {"a": [], "b": []}

    async def site(scope, receive, send):
        if scope["path"] == "/tell":
            name, _, what = scope["query_string"].decode().partition("=")
            told[name].append(what)
        await HTMLResponse(PAGE)(scope, receive, send)

    def script(text):
        return tool("browser_evaluate", function=f"() => {text}")

    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "install Chromium, or set CHROMIUM to its path"
    launch = {"executablePath": chromium, "args": [*OFFLINE, f"--log-file={tmp_path}/log"]}
    browser = {"browserName": "chromium", "isolated": True, "launchOptions": launch}
    (config := tmp_path / "playwright.json").write_text(json.dumps({"browser": browser}))
    options = "--headless", "--no-sandbox", "--config", config, "--output-dir", tmp_path
    paste(modules / ".bin/playwright-mcp", *options, HOME=str(tmp_path))
    async with Loopback(site) as server:
        runs = {}
        for name in told:
            calls = [
                {"do": tool("browser_navigate", url=f"{server.url}/?{name}")},
                {"do": script("add('tea')"), "undo": script("remove('tea')")},
                {"do": script("tell('slow').then(() => new Promise(() => {}))"), "name": "slow"},
            ]
            runs[name] = await fleet.start(work, calls, grace=120)
        await eventually(lambda: all(each == ["tea", "slow"] for each in told.values()), 150)
        assert len(processes_of(tmp_path)) >= 4
        for name, other in [("a", ["tea", "slow"]), ("b", ["tea", "slow", ""])]:
            await runs[name].cancel()
            outcome = await asyncio.wait_for(runs[name].outcome(), 100)
            assert (told[name], told["b" if name == "a" else "a"]) == (["tea", "slow", ""], other)
            assert outcome.clean and stops(outcome)["slow"] in ("confirmed", "killed")
    assert not processes_of(tmp_path)
