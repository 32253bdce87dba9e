"""Restate's server, from its makers' npm packages: one node, on loopback, with no telemetry."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from countermand.ops.local_server import free_port
from dev.benchmarks import own_network
from dev.benchmarks.rivals import Missing
from dev.interop.environments import node_environment

_CONFIG = """
base-dir = "{folder}/restate"
node-name = "bench"
disable-telemetry = true
log-filter = "warn"
listen-mode = "tcp"
bind-ip = "127.0.0.1"
bind-port = {node}
advertised-host = "127.0.0.1"
# By default there are 24, and a call to a child goes from one to another.
default-num-partitions = 1

[admin]
bind-address = "127.0.0.1:{admin}"
disable-web-ui = true

[ingress]
bind-address = "127.0.0.1:{ingress}"

[log-server]
# Temporal's server is in memory, so this one does not wait for the disk either.
rocksdb-disable-wal-fsync = true
"""


@dataclass(frozen=True)
class Server:
    admin: str
    ingress: str
    http: aiohttp.ClientSession


def installed() -> Path:
    try:
        folder = node_environment("restate", Path(__file__).with_name("package.json"))
    except RuntimeError as error:
        raise Missing(f"its server could not be installed: {error}") from None
    for program in folder.glob("node_modules/@restatedev/*/bin/restate-server"):
        return program
    raise Missing(f"npm gave no server for this platform; delete {folder} to try again")


@contextlib.asynccontextmanager
async def serving(endpoint: str, folder: Path) -> AsyncIterator[Server]:
    """Run a server for the length of the block, with the handlers at `endpoint` registered."""
    if not own_network.is_entered():
        raise Missing(
            "its server asks GitHub for its latest release, which no setting stops, "
            "and `unshare` could not give it a network of its own"
        )
    program = await asyncio.to_thread(installed)
    ports = {name: free_port() for name in ("node", "admin", "ingress")}
    config, log = folder / "restate.toml", folder / "restate.log"
    config.write_text(_CONFIG.format(folder=folder, **ports))
    admin, ingress = (f"http://127.0.0.1:{ports[name]}" for name in ("admin", "ingress"))
    with log.open("w") as output:
        # With no environment, as a RESTATE_ variable would override the file.
        process = await asyncio.create_subprocess_exec(
            program, "--config-file", config, env={}, stdout=output, stderr=output
        )
    try:
        # Its connections stay open between turns, as a Temporal client's does.
        connector = aiohttp.TCPConnector(keepalive_timeout=3600)
        async with aiohttp.ClientSession(connector=connector) as http:

            async def is_up() -> bool:
                with contextlib.suppress(aiohttp.ClientConnectionError):
                    async with (
                        http.post(f"{admin}/deployments", json={"uri": endpoint}) as registered,
                        http.get(f"{ingress}/restate/health") as health,
                    ):
                        return registered.ok and health.ok and "Fan" in await health.text()
                return False

            deadline = asyncio.get_running_loop().time() + 60
            while not await is_up():
                if process.returncode is not None or asyncio.get_running_loop().time() > deadline:
                    raise RuntimeError(f"Restate did not start:\n{log.read_text()}")
                await asyncio.sleep(0.2)
            yield Server(admin, ingress, http)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
