import asyncio
import gc
import os

import pytest

from countermand.addons.feed.client import FeedReader
from countermand.testing import SimulatedAgent, local_temporal
from dev import worker_commands
from dev.demos.bank import Bank
from tests.support.fleet import Fleet
from tests.support.listings import late_listing, throttled_listing  # noqa: F401
from tests.support.server import QUICK_DELETES, arguments
from tests.support.steps import book  # noqa: F401

# Nothing that the developer has configured may reach a test.
for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "COUNTERMAND_"))]:
    del os.environ[name]
os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull
# Collecting garbage is otherwise a large part of what the tests, and their Temporal, do.
os.environ.setdefault("GOGC", "400")
gc.set_threshold(50_000)

# Each test leaves several task queues behind, and Temporal would spend time on all of them.
CHEAP_QUEUES = (
    *(f"metrics.breakdownBy{tag}=false" for tag in ("TaskQueue", "Partition", "BuildID")),
    "matching.enableMigration=false",
    'matching.maxTaskQueueIdleTime="90s"',
)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
async def temporal():
    settings = arguments(*QUICK_DELETES, *CHEAP_QUEUES)
    commands = os.environ.get("WORKER_COMMANDS") or "off"
    if commands not in ("on", "off"):
        pytest.exit("WORKER_COMMANDS must be on or off")
    settings += worker_commands.arguments(commands == "on")
    async with local_temporal(ui_port=None, arguments=settings) as server:
        if commands == "on" and not await worker_commands.are_on(await server.connect()):
            pytest.exit("WORKER_COMMANDS=on needs a `temporal` with server 1.32 or later on PATH")
        yield server


@pytest.fixture
async def agent():
    async with SimulatedAgent() as agent:
        yield agent


@pytest.fixture
async def bank(monkeypatch):
    async with Bank() as bank:
        monkeypatch.setenv("BANK_URL", bank.url)
        yield bank


@pytest.fixture
def feed_fault():
    """`FEED=dead pytest tests/...` runs any tests so. It reaches the workers in this process."""
    return os.environ.get("FEED", "sound")


@pytest.fixture
def feed(feed_fault, monkeypatch):
    read = FeedReader.read

    async def faulty(self, wait):
        if feed_fault == "dead":
            raise ConnectionError("the feed is dead")
        seen = []
        async for entry in read(self, wait):
            await asyncio.sleep(0.2 * (feed_fault == "slow"))
            seen = [*seen, entry, entry] if feed_fault == "repeating" else [entry]
            for each in seen:
                yield each

    if feed_fault != "sound":
        monkeypatch.setattr(FeedReader, "read", faulty)


@pytest.fixture
async def fleet(temporal, agent, feed, tmp_path):
    """A task queue of the test's own, on which `agent` goes by the name "agent"."""
    async with Fleet(temporal, tmp_path, {"agent": {"a2a": agent.url}}) as fleet:
        yield fleet
