"""A local Temporal: the real Temporal CLI's dev server, on loopback."""

import asyncio
import contextlib
import ctypes
import errno
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from temporalio.api.namespace.v1 import UpdateNamespaceInfo
from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest
from temporalio.client import Client, Plugin
from temporalio.service import RPCError

from countermand.model import names
from countermand.model.errors import Unavailable, clip
from countermand.saga.visibility import KEYS, LABELS, type_name
from countermand.settings import traces
from countermand.settings.store import data_folder

SETTINGS = (
    # By default each level of a tree can wait up to 50 ms for its turn.
    "history.transferProcessorMaxPollRPS=2000",
    # By default no timer fires sooner than a second after it was set.
    'history.timerProcessorMaxTimeShift="50ms"',
    "history.timerProcessorMaxPollRPS=2000",
    # By default there are 512 of each. In a burst they time each other out, and do the work again.
    "history.transferProcessorSchedulerWorkerCount=32",
    "history.timerProcessorSchedulerWorkerCount=32",
    "history.visibilityProcessorSchedulerWorkerCount=8",
    # By default each task queue has four partitions, which one process has no use for.
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
    # By default Temporal takes no notice of fairness keys.
    "matching.enableFairness=true",
    "frontend.enableServerVersionCheck=false",
)
# As on a real server. The dev server would read its database several times for each one written.
_CACHED_ATTRIBUTES = "system.forceSearchAttributesCacheRefreshOnRead=false"
_START_SECONDS = 60
_DOWNLOAD = """
import asyncio, sys
from temporalio.testing import WorkflowEnvironment
async def main():
    await (await WorkflowEnvironment.start_local(download_dest_dir=sys.argv[1])).shutdown()
asyncio.run(main())
"""


@dataclass(frozen=True)
class LocalTemporal:
    address: str
    ui: str | None
    pid: int

    async def connect(self, plugins: Sequence[Plugin] = ()) -> Client:
        """A Temporal client of this server, whatever the TEMPORAL_* settings say."""
        return await Client.connect(
            self.address, interceptors=traces.interceptors(), plugins=plugins
        )


def find_cli() -> Path:
    """`temporal` on PATH, or else the copy that Temporal's SDK downloads."""
    if on_path := shutil.which("temporal"):
        return Path(on_path)
    folder = data_folder() / "bin"
    if not _downloaded(folder):
        folder.mkdir(parents=True, exist_ok=True)
        # In a process of its own, because the SDK also starts the server, which writes to stdout.
        with contextlib.suppress(subprocess.TimeoutExpired):
            command = [sys.executable, "-c", _DOWNLOAD, str(folder)]
            subprocess.run(command, capture_output=True, timeout=300)
    if found := _downloaded(folder):
        return found[-1]
    raise Unavailable(
        "`temporal` is not on PATH and could not be downloaded; install the Temporal CLI "
        "(`brew install temporal`, or `conda install -c conda-forge temporalio-cli`), "
        "or set TEMPORAL_ADDRESS to a running server"
    )


def _downloaded(folder: Path) -> list[Path]:
    files = folder.glob("temporal-cli-*")
    return sorted(file for file in files if not file.name.endswith(".downloading"))


def free_port(preferred: int = 0) -> int:
    """Not an ephemeral one, which a connection could take before its server has bound it."""
    while True:
        port, preferred = preferred or 10_000 + secrets.randbelow(22_000), 0
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", port))
            except OSError as error:
                if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                    raise
            else:
                return port


@contextlib.asynccontextmanager
async def local_temporal(
    *,
    port: int | None = None,
    ui_port: int | None = 0,
    database: Path | None = None,
    searchable: bool = True,
    arguments: Sequence[str] = (),
) -> AsyncIterator[LocalTemporal]:
    """Run a server for the length of the block. With `ui_port=None` it has no UI."""
    if port and free_port(port) != port:
        raise Unavailable(f"port {port} is in use; stop what listens there, or choose another port")
    port = port or free_port()
    command = [str(await asyncio.to_thread(find_cli)), "server", "start-dev", "--ip", "127.0.0.1"]
    command += ["--port", str(port), "--log-level", "error", *arguments]
    ui_port = None if ui_port is None else free_port(ui_port)
    command += ["--headless"] if ui_port is None else ["--ui-port", str(ui_port)]
    for setting in (*SETTINGS, _CACHED_ATTRIBUTES) if searchable else SETTINGS:
        command += ["--dynamic-config-value", setting]
    for key in (*KEYS, LABELS) if searchable else ():
        command += ["--search-attribute", f"{key.name}={type_name(key)}"]
    if database is not None:
        database.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            database.chmod(0o600)
        command += ["--db-filename", str(database)]
    with tempfile.TemporaryFile() as output:
        # In a session of its own, so that Ctrl-C cancels the run and leaves its server standing.
        server = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            umask=0o077,  # Its database holds every value of every run.
            preexec_fn=_die_with_parent(),
        )
        try:
            if not await _comes_up(server, f"127.0.0.1:{port}"):
                output.seek(0)
                said = " ".join(output.read().decode(errors="replace").split())
                raise Unavailable(f"the local Temporal did not start: {clip(said[-500:])}")
            if database is None:
                await _mark_temporary(f"127.0.0.1:{port}")
            ui = None if ui_port is None else f"http://127.0.0.1:{ui_port}"
            yield LocalTemporal(f"127.0.0.1:{port}", ui, server.pid)
        finally:
            # One that keeps nothing has nothing to finish.
            server.terminate() if database else server.kill()
            try:
                await asyncio.to_thread(server.wait, 15)
            finally:
                server.kill()


async def _comes_up(server: "subprocess.Popen[bytes]", address: str) -> bool:
    deadline = asyncio.get_running_loop().time() + _START_SECONDS
    while server.poll() is None and asyncio.get_running_loop().time() < deadline:
        with contextlib.suppress(RuntimeError, RPCError):
            await (await Client.connect(address)).count_workflows("WorkflowId = 'ready'")
            return True
        await asyncio.sleep(0.05)
    return False


async def _mark_temporary(address: str) -> None:
    """So that the store does not go on keeping values for a namespace that is gone."""
    client = await Client.connect(address)
    mark = UpdateNamespaceInfo(data={names.TEMPORARY: str(time.time())})
    await client.workflow_service.update_namespace(
        UpdateNamespaceRequest(namespace=client.namespace, update_info=mark), retry=True
    )


def _die_with_parent() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    prctl, set_parent_death_signal = ctypes.CDLL(None).prctl, 1
    return lambda: prctl(set_parent_death_signal, signal.SIGKILL)
