"""Lists of servers as hosts write them, pasted into the config or named by it."""

import json

import pytest

from countermand import ConfigError
from countermand.settings.config import load
from tests.agents.mcp.servers import SHOP, call, tool

CLAUDE = """{
  "globalShortcut": "",
  "mcpServers": {
    "git": {"command": "uvx", "args": ["mcp-server-git", "//a/*b*/"],
      "env": {"KEY": "${env:THE_KEY}"}},
    "web": {"url": "http://127.0.0.1:1/mcp", "headers": {"Authorization": "Bearer ${THE_KEY}"}},
    "old": {"command": "gone", "disabled": true, "autoApprove": []}
  }
}
"""
VS_CODE = """// The team's servers.
{
\t"inputs": [{"type": "promptString", "id": "the-key", "password": true}],
\t"servers": { /* One of
\t\teach kind. */
\t\t"git": {
\t\t\t"type": "stdio", // It's local.
\t\t\t"command": "uvx",
\t\t\t"args": ["mcp-server-git", "//a/*b*/",],
\t\t\t"env": {"KEY": "${input:the-key}"},
\t\t\t"version": "1.0.0",
\t\t},
\t\t"web": {
\t\t\t"type": "http",
\t\t\t"url": "${BASE:-http://127.0.0.1:1}/mcp",
\t\t\t"headers": {"Authorization": "Bearer ${env:THE_KEY}"}
\t\t},
\t}
}
"""
INSIDE_YAML = "sweep_every: 0\n" + VS_CODE[VS_CODE.index('"servers"') : VS_CODE.rindex("}")]


@pytest.fixture(autouse=True)
def the_key(monkeypatch):
    monkeypatch.setenv("THE_KEY", "hunter2-hunter2")


@pytest.mark.parametrize("on_windows", [False, True])
@pytest.mark.parametrize(
    ("text", "is_named"),
    [(CLAUDE, False), (CLAUDE, True), (VS_CODE, False), (VS_CODE, True), (INSIDE_YAML, False)],
    ids=["claude", "claude-named", "vs-code", "vs-code-named", "inside-yaml"],
)
def test_a_list_works_as_it_is(tmp_path, text, is_named, on_windows):
    config = tmp_path / "countermand.yaml"
    config.write_text("mcpServers: mcp.json")
    text = "\ufeff" + text.replace("\n", "\r\n") if on_windows else text
    (tmp_path / "mcp.json" if is_named else config).write_bytes(text.encode())
    (loaded := load(config)).check_agents()
    git, web = loaded.agents.values()
    assert git.command() == ["uvx", "mcp-server-git", "//a/*b*/"]
    assert git.environment()["KEY"] == "hunter2-hunter2"
    assert web.url() == "http://127.0.0.1:1/mcp"
    assert web.all_headers() == {"Authorization": "Bearer hunter2-hunter2"}
    assert "hunter2" not in loaded.model_dump_json()


def test_the_config_adds_its_own_settings_to_a_named_list(tmp_path):
    (folder := tmp_path / "project/.vscode").mkdir(parents=True)
    (folder.parent / ".env").write_text("# Keys.\nexport A='b c'\nD=e # Why.\n")
    entry = {"command": "x", "args": ["${workspaceFolder}"], "envFile": "${workspaceFolder}/.env"}
    (folder / "mcp.json").write_text(json.dumps({"servers": {"git": entry}}))
    git = load({"servers": str(folder / "mcp.json"), "agents": {"git": {"stateless": True}}})
    git = git.agents["git"]
    assert git.stateless and git.command() == ["x", str(folder.parent)]
    assert (git.environment()["A"], git.environment()["D"]) == ("b c", "e")


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ({"command": "x", "env": {"K": "${env:UNSET_KEY}"}}, "needs the variable UNSET_KEY"),
        ({"command": "x", "args": ["${input:unset-key}"]}, "needs the variable UNSET_KEY"),
        ({"command": "x", "args": ["${config:a.b}"]}, r"write \$\{env:NAME\}"),
        ({"url": "http://127.0.0.1:1/sse", "type": "sse"}, 'with "type": "http"'),
        ({"command": "x", "args": "-y"}, "mcpServers.a.args"),
        ({"command": "x", "evn": {}}, "mcpServers.a.evn: there is no such key"),
        ({"url": "http://127.0.0.1:1/mcp?key=x"}, r"a.url: .* write \$\{env:NAME\}"),
        ({"url": "http://127.0.0.1:1", "headers": {"A": "b\xa0c"}}, "one line of ASCII"),
        ({"args": []}, 'its "command" or its "url"'),
    ],
)
def test_what_cannot_work_says_what_to_write(entry, fault):
    with pytest.raises(ConfigError, match=fault):
        load({"mcpServers": {"a": entry}}).check_agents()


@pytest.mark.parametrize("is_pasted", [True, False])
async def test_a_variable_reaches_the_server_and_not_history(fleet, tmp_path, is_pasted):
    program, *arguments = *SHOP, str(tmp_path / "log")
    rest = {"env": {"SHOP_KEY": "${env:THE_KEY}"}, "cwd": str(tmp_path)}
    if is_pasted:
        fleet.config["mcpServers"] = {"server": {"command": program, "args": arguments, **rest}}
    else:
        fleet.config["agents"]["server"] = {"mcp": [program, *arguments], **rest}
    given = {"none": None, "large": 2**70, "odd": [1.0, "é\u2028", {"_meta": None}]}
    run = await fleet.start(call, tool("echo", **given))
    echoed = json.loads((await run.outcome()).result["text"])
    assert echoed == {"given": given, "key": "[secret]", "in": str(tmp_path)}
    history = await (await fleet.handle(run)).fetch_history()
    assert not any(b"hunter2" in event.SerializeToString() for event in history.events)
