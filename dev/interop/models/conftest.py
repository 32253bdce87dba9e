import contextlib
import re
import subprocess
from dataclasses import dataclass

import httpx
import pytest

from countermand.ops.local_server import free_port
from dev.interop.environments import QUIET
from dev.interop.models import llama
from tests.conftest import agent, bank, book, feed, feed_fault, fleet, temporal  # noqa: F401
from tests.support.fleet import eventually

LIMIT = 500


@dataclass
class Ended:
    tokens: int
    """Those of the prompt and of the reply."""
    written: int | None
    """Only a reply that came to its end has a count."""
    was_cancelled: bool


class Server:
    """It never ends a reply short of `limit`, so only a cancel can."""

    def __init__(self, port, log):
        self.url, self.limit = f"http://127.0.0.1:{port}/v1", LIMIT
        self.variables = QUIET | {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "none"}
        self._log, self._seen = log, 0

    def forget(self):
        self._seen = self._log.stat().st_size

    async def ended(self):
        """What the log says of each request since `forget`, once all of them have ended."""

        def read():
            log, found = self._log.read_bytes()[self._seen :].decode(errors="replace"), []
            for task in re.findall(r"task (\d+) \| processing task", log):
                end = re.search(rf"task {task} \| stop processing: n_tokens = (\d+)", log)
                if end is None:
                    return None
                timing = re.search(rf"task {task} \| \n.*\n +eval time.*/ +(\d+) tokens", log)
                was_cancelled = f"cancel task, id_task = {task}\n" in log
                found.append(Ended(int(end[1]), timing and int(timing[1]), was_cancelled))
            return found

        return await eventually(read, 300)


@pytest.fixture(scope="session")
async def server(tmp_path_factory):
    port, path = free_port(), tmp_path_factory.mktemp("llama") / "server.log"
    command = [*llama.command(port), "--ignore-eos", "--n-predict", str(LIMIT), "--temp", "0"]
    with path.open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=QUIET)
    served = Server(port, path)

    async def is_ready():
        assert process.poll() is None, path.read_text()
        with contextlib.suppress(httpx.TransportError):
            return (await http.get(f"{served.url}/health")).is_success

    try:
        async with httpx.AsyncClient(trust_env=False) as http:
            await eventually(is_ready, 120)
        yield served
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def model(server, monkeypatch):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    server.forget()
    return server
