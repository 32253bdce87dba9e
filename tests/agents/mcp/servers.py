"""Runs a server that keeps a log, and the delegations that call it."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from temporalio import activity

from countermand import Reply, Saga, Undo, delegation, send_undo
from countermand.ops.local_server import free_port
from tests.support.fleet import eventually

COMMAND = [sys.executable, str(Path(__file__).with_name("server.py"))]
SHOP = [sys.executable, "-IS", str(Path(__file__).with_name("shop.py"))]
OLD, NEW = "2025-11-25", "2026-07-28"


class Served:
    def __init__(self, log, settings):
        self.file, self.settings = log, settings

    def entries(self, what):
        lines = self.file.read_text().splitlines() if self.file.exists() else []
        return [(name, pid) for kind, name, pid in map(json.loads, lines) if kind == what]

    def names(self, what):
        return [name for name, _ in self.entries(what)]

    async def reached(self, what, name):
        await eventually(lambda: name in self.names(what))
        return next(pid for each, pid in reversed(self.entries(what)) if each == name)

    def flag(self, name):
        return self.file.with_name(f"{self.file.name}.{name}")

    def release(self):
        self.flag("release").touch()


def is_alive(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False


@asynccontextmanager
async def over_http(command, log, env=None):
    port = free_port()
    process = await asyncio.create_subprocess_exec(*command, str(log), str(port), env=env)

    async def listens():
        assert process.returncode is None
        with suppress(OSError):
            (await asyncio.open_connection("127.0.0.1", port))[1].close()
            return True

    try:
        await eventually(listens)
        yield Served(log, {"mcp": f"http://127.0.0.1:{port}/mcp"})
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def tool(tool, /, **arguments):
    return {"tool": tool, "arguments": arguments}


@delegation
async def call(saga: Saga, message: dict) -> Reply:
    return await saga.delegate("server", message)


@activity.defn
async def release_by_id(undo: Undo[dict, Reply]) -> None:
    await send_undo(undo, "server", tool("release", name=undo.result.data["id"]))


@delegation
async def stay(saga: Saga, name: str) -> None:
    await saga.delegate("server", tool("reserve", name=name), undo=tool("release", name=name))
    await saga.delegate("server", tool("reserve", name=f"{name}2"), undo=release_by_id)
    await saga.ask("Go on?")
