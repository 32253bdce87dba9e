"""Starts the real servers, and reads how much work each has done."""

import asyncio
import os
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from dev.interop.environments import QUIET, node_environment, python_environment
from tests.agents.a2a.driver import Worker

HERE = Path(__file__).parent
KEY_VARIABLE, KEY = "OS_SECURITY_KEY", "the-key-of-the-interop-tests"

# The script of each server, by the name of its pins.
SERVERS = {
    "a2a-sdk-1": "sdk_1.py",
    "a2a-sdk-0.3": "sdk_0_3.py",
    "a2a-js": "sdk_js.cjs",
    "agno": "agent_os.py",
    "fasta2a": "fast.py",
    "langgraph": "langgraph_server.py",
    "strands": "strands_server.py",
    "adk": "adk_server.py",
}
# The server, the path, the settings, and the dialect that must be chosen.
AGENTS = {
    "sdk-1": ("a2a-sdk-1", "", {}, "jsonrpc-1.0"),
    "sdk-1-http": ("a2a-sdk-1", "", {"dialect": "http+json"}, "http+json"),
    "sdk-0_3": ("a2a-sdk-0.3", "", {}, "jsonrpc-0.3"),
    "js": ("a2a-js", "", {}, "jsonrpc-1.0"),
    "agno": ("agno", "/a2a/agents/stored", {"token_env": KEY_VARIABLE}, "agno"),
    "agno-no-db": ("agno", "/a2a/agents/forgetful", {"token_env": KEY_VARIABLE}, "agno"),
    "agno-team": ("agno", "/a2a/teams/crew", {"token_env": KEY_VARIABLE}, "agno"),
    "fasta2a": ("fasta2a", "", {}, "jsonrpc-1.0"),
}
# These have tests of their own. LangGraph wants an assistant's id, made from the graph's name.
OTHERS = {
    "agno-workflow": ("agno", "/a2a/workflows/pipeline", {"token_env": KEY_VARIABLE}, "agno"),
    "langgraph": ("langgraph", "/a2a/13e60b78-9d01-5b9f-a010-a094d74cd036", {}, "jsonrpc-1.0"),
    "langgraph-def": ("langgraph", "/a2a/e7d9fc4b-726b-5b27-9f4e-08387774d017", {}, "jsonrpc-1.0"),
    "strands": ("strands", "", {}, "jsonrpc-0.3"),
    "adk": ("adk", "/plain", {}, "jsonrpc-1.0"),
    "adk-streaming": ("adk", "/streaming", {}, "jsonrpc-1.0"),
}
SDKS = ["sdk-1", "sdk-1-http", "sdk-0_3", "js"]
LISTING = ["sdk-1", "sdk-1-http", "js"]


def on(*names):
    return pytest.mark.parametrize("real", names, indirect=True)


def job(units, *words):
    """A message that asks for work under a name of its own."""
    return " ".join([f"job{uuid.uuid4().hex[:8]}", str(units), *words])


def written(units):
    return "".join(f"unit {unit}\n" for unit in range(1, units + 1))


@dataclass
class RealAgent:
    name: str
    settings: dict
    dialect: str
    work_log: Path

    def worker(self):
        settings = dict(self.settings)
        return Worker(settings.pop("a2a"), **settings)

    def _lines(self, message):
        name = message.split()[0]
        return [line for line in self.work_log.read_text().splitlines() if line.startswith(name)]

    def units(self, message):
        """The units of work that were really done for a message."""
        return len(self._lines(message))

    def contexts(self, message):
        return {line.split()[2] for line in self._lines(message)}

    def let_finish(self, message):
        self.work_log.with_name(message.split()[0]).touch()

    async def reaches(self, message, units):
        async with asyncio.timeout(60):
            while self.units(message) < units:
                await asyncio.sleep(0.02)

    async def final_units(self, message):
        """Its units, having checked that it does no more while another job does six."""
        before = self.units(message)
        async with self.worker() as worker:
            assert (await worker.start(job(6))).last.state == "completed"
        assert self.units(message) == before, "the work went on"
        return before


def _command(server):
    script = HERE / "servers" / SERVERS[server]
    if script.suffix == ".cjs":
        modules = node_environment(server, HERE / "pins/package.json") / "node_modules"
        return ["node", script], {"NODE_PATH": str(modules)}
    return [python_environment(server, HERE / f"pins/{server}.txt"), script], {}


@asynccontextmanager
async def serving(server, folder):
    """Run a server, and give its URL and its work log."""
    command, variables = await asyncio.to_thread(_command, server)
    url_file, work_log = folder / "url", folder / "work"
    url_file.touch()
    work_log.touch()
    variables |= {"URL_FILE": str(url_file), "WORK_LOG": str(work_log), KEY_VARIABLE: KEY}
    with (folder / "output").open("w") as output:
        process = await asyncio.create_subprocess_exec(
            *command, cwd=folder, env=os.environ | QUIET | variables, stdout=output, stderr=output
        )
    try:
        async with asyncio.timeout(120):
            while not url_file.read_text().endswith("\n"):
                assert process.returncode is None, (folder / "output").read_text()
                await asyncio.sleep(0.05)
        yield url_file.read_text().strip(), work_log
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
