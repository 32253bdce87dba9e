"""`framework` is a worker in that framework's own venv, which serves its module in `agents/`."""

import asyncio
import contextlib
from pathlib import Path

import pytest

from countermand.testing import ScriptedModel
from dev.interop.effects.agents.hotel import sql
from dev.interop.environments import QUIET, python_environment
from tests.conftest import temporal  # noqa: F401
from tests.support.fleet import Fleet, eventually

HERE = Path(__file__).parent
AGENTS = "dev.interop.effects.agents"
_TABLES = {"rooms": "key PRIMARY KEY, city", "log": "line, time", "holds": "what"}


def pytest_itemcollected(item):
    # The first test of a framework also installs it.
    item.add_marker(pytest.mark.timeout(900))


class Hotel:
    """Its log has `?city` as a call begins, `+city` once it has acted, and `-city` for an undo."""

    @property
    def rooms(self):
        return sorted(city for (city,) in sql("SELECT city FROM rooms"))

    @property
    def log(self):
        return [line for (line,) in sql("SELECT line FROM log ORDER BY rowid")]

    def times(self, line):
        return [time for (time,) in sql("SELECT time FROM log WHERE line = ?", line)]

    def hold(self, city):
        sql("INSERT INTO holds VALUES (?)", city)

    def release(self):
        sql("DELETE FROM holds")

    async def reached(self, line):
        await eventually(lambda: line in self.log)


class Framework:
    def __init__(self, name, fleet, model):
        self.name, self.fleet, self.model = name, fleet, model
        self._worker = None

    async def serve(self):
        if self._worker is not None:
            return
        # The A2A suite has a server of each framework but CrewAI, and shares its venv.
        [pins] = HERE.parent.glob(f"*/pins/{self.name}.txt")
        python = await asyncio.to_thread(python_environment, self.name, pins)
        folder, output = self.fleet.folder, self.fleet.folder / "output"
        ours = {"OPENAI_BASE_URL": self.model.url, "OPENAI_API_KEY": "none", "HOME": str(folder)}
        with output.open("w") as file:
            self._worker = await asyncio.create_subprocess_exec(
                *(python, "-m", "countermand", "worker", "--json"),
                *(f"{AGENTS}.with_{self.name}", f"{AGENTS}.hotel"),
                cwd=folder,
                env=self.fleet.environment | QUIET | ours,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

        def is_up():
            assert self._worker.returncode is None, output.read_text()
            return self.fleet.queue in output.read_text()

        await eventually(is_up, timeout=300)

    async def kill(self):
        worker, self._worker = self._worker, None
        if worker is not None:
            with contextlib.suppress(ProcessLookupError):
                worker.kill()
            await worker.wait()

    async def start(self, route, *turns, grace=60, **options):
        await self.serve()
        self.model.turns = list(turns)
        # A framework imports much at its first run, which holds up the worker's heartbeats.
        step = {"route": route, "on_cancel": "interrupt", "timeout": 300, "heartbeat_timeout": 120}
        return await self.fleet.start("plan", step | options, grace=grace)


@pytest.fixture(scope="session")
async def frameworks(temporal, tmp_path_factory):  # noqa: F811
    """Each worker is started when it is first wanted, for to import a framework takes seconds."""
    started = {}
    async with contextlib.AsyncExitStack() as stack:
        model = await stack.enter_async_context(ScriptedModel())
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("HOTEL", str(tmp_path_factory.mktemp("hotel") / "hotel.sqlite"))
        sql("PRAGMA journal_mode = WAL")
        for table, columns in _TABLES.items():
            sql(f"CREATE TABLE {table} ({columns})")

        def get(name):
            if name not in started:
                fleet = Fleet(temporal, tmp_path_factory.mktemp(name), {})
                started[name] = Framework(name, fleet, model)
                stack.push_async_callback(started[name].kill)
            return started[name]

        yield get


@pytest.fixture
def framework(request, frameworks):
    return frameworks(request.param)


@pytest.fixture
def model(framework):
    framework.model.journal.entries.clear()
    framework.model._released.clear()
    yield framework.model
    framework.model.release()


@pytest.fixture
def hotel(frameworks):
    for table in _TABLES:
        sql(f"DELETE FROM {table}")
    yield (hotel := Hotel())
    hotel.release()
