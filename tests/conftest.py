import gc
import os

import pytest

from countermand.testing import SimulatedAgent, local_temporal
from demos.bank import Bank
from tests.support.fleet import Fleet
from tests.support.steps import book  # noqa: F401

# Nothing that the developer has configured may reach a test.
for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "COUNTERMAND_"))]:
    del os.environ[name]
os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull
# Collecting garbage is otherwise a large part of what the tests, and their Temporal, do.
os.environ.setdefault("GOGC", "400")
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
async def temporal():
    async with local_temporal(ui_port=None) as server:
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
async def fleet(temporal, agent, tmp_path):
    """A task queue of the test's own, on which `agent` goes by the name "agent"."""
    async with Fleet(temporal, tmp_path, {"agent": {"a2a": agent.url}}) as fleet:
        yield fleet
