"""The chat of the manual, with its code as printed, and its commands but for their ports."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import sqlite3
import sys
import uuid
from pathlib import Path

import httpx
import pytest

from countermand.ops.local_server import free_port
from countermand.testing import ScriptedModel
from dev.interop.environments import QUIET, node_environment
from tests.support.fleet import ROOT, eventually

HERE = Path(__file__).parent
TOKEN = "ann-token"


def blocks(language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / "docs/guides/chat.md").read_text(), re.DOTALL
    )


class Shop:
    """`app` is the manual's FastAPI app, and `gateway` that of `countermand dev`."""

    def __init__(self, folder, model, app, gateway):
        self.folder, self.model, self.app, self.gateway = folder, model, app, gateway

    def database(self):
        return contextlib.closing(sqlite3.connect(self.folder / "shop.db", timeout=60))

    def standing(self):
        with self.database() as db:
            rows = db.execute("SELECT value FROM changes WHERE user = 'ann' ORDER BY rowid")
            return [value for (value,) in rows]


@pytest.fixture(scope="module")
async def served(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("shop"), [free_port() for _ in range(3)]
    [code], [commands] = blocks("python"), blocks("sh")
    assert len(code.splitlines()) < 80
    (folder / "app.py").write_text(code)
    keys = [{"principal": "ann", "token_env": "TOKEN"}]
    (folder / "countermand.yaml").write_text(json.dumps({"gateway": {"keys": keys}}))
    options = f"--port {ports[1]} --temporal-port {ports[2]} --ui-port 0"
    commands = commands.replace("8000", str(ports[0])).replace("dev app", f"dev app {options}")
    app, gateway = (f"http://127.0.0.1:{port}" for port in ports[:2])

    async with ScriptedModel() as model, httpx.AsyncClient(trust_env=False) as http:
        variables = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TEMPORAL_ADDRESS": f"127.0.0.1:{ports[2]}",
            "OPENAI_BASE_URL": model.url,
            "OPENAI_API_KEY": "none",
            "TOKEN": TOKEN,
        }
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("TEMPORAL_", "COUNTERMAND_"))
        }
        shell = await asyncio.create_subprocess_exec(
            *("bash", "-ec", commands),
            cwd=folder,
            env=inherited | QUIET | {"TEMPORAL_CONFIG_FILE": os.devnull} | variables,
            start_new_session=True,
        )

        async def is_up():
            assert shell.returncode is None
            await asyncio.sleep(0.2)
            with contextlib.suppress(httpx.TransportError):
                refused = await http.get(f"{app}/chat/ai-sdk/support/1/stream")
                return (
                    refused.status_code == 401 and (await http.get(f"{gateway}/readyz")).is_success
                )

        try:
            await eventually(is_up, timeout=180)
            yield Shop(folder, model, f"{app}/chat", gateway)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            await shell.wait()


@pytest.fixture
def shop(served):
    with served.database() as db, db:
        db.execute("DELETE FROM changes")
    served.model.journal.entries.clear()
    served.model._released.clear()
    return served


class Browser:
    def __init__(self, process):
        self._process, self._numbers, self._waiting = process, itertools.count(), {}

    async def listen(self):
        async for line in self._process.stdout:
            reply = json.loads(line)
            self._waiting.pop(reply["number"]).set_result(reply)
        for each in self._waiting.values():
            each.set_result({"failure": "node has ended"})

    async def ask(self, tab, verb, *given):
        reply = self._waiting[number := next(self._numbers)] = asyncio.Future()
        command = {"number": number, "tab": tab, "verb": verb, "given": given}
        self._process.stdin.write(f"{json.dumps(command)}\n".encode())
        assert "failure" not in await reply, reply.result()["failure"]
        return reply.result().get("value")

    async def open(self, protocol, server, chat=None, saved=(), token=TOKEN, name="support"):
        tab = Tab(self, protocol, chat or uuid.uuid4().hex)
        await tab.do("open", protocol, f"{server}/{protocol}/{name}", token, tab.chat, saved)
        return tab


class Tab:
    def __init__(self, browser, protocol, chat):
        self.browser, self.protocol, self.chat = browser, protocol, chat
        self._name = uuid.uuid4().hex

    async def do(self, verb, *given):
        return await self.browser.ask(self._name, verb, *given)

    async def shows(self, condition=lambda page: not page["busy"]):
        async def check():
            page = await self.do("look")
            assert "error" not in page, page["error"]
            return condition(page) and page

        return await eventually(check)

    async def after(self, verb, *given):
        await self.do(verb, *given)
        return await self.shows(
            lambda page: not page["busy"] and (page["asked"] or "outcome" in page)
        )

    async def reload(self, server):
        """The AI SDK's page has saved its messages up to the user's last, and AG-UI's all."""
        messages = (await self.do("look"))["messages"]
        while self.protocol == "ai-sdk" and messages[-1]["role"] != "user":
            messages.pop()
        await self.do("stop")
        tab = await self.browser.open(self.protocol, server, self.chat, messages)
        await tab.do("attach")
        return tab


@pytest.fixture(scope="module")
async def browser(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    installed = await asyncio.to_thread(
        node_environment, "chat-clients", HERE / "pins/package.json"
    )
    (folder / "node_modules").symlink_to(installed / "node_modules")
    for name, code in zip(("ai-sdk.mjs", "ag-ui.mjs"), blocks("js"), strict=True):
        (folder / name).write_text(code)
    process = await asyncio.create_subprocess_exec(
        *("node", shutil.copy(HERE / "browser.mjs", folder)),
        env=os.environ | QUIET,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        limit=2**22,
    )
    listening = asyncio.create_task((browser := Browser(process)).listen())
    yield browser
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await asyncio.gather(process.wait(), listening)
