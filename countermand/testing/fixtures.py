"""Fixtures for pytest. In conftest.py: `pytest_plugins = ["countermand.testing.fixtures"]`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import pytest
import pytest_asyncio

from countermand.ops.local_server import LocalTemporal, local_temporal
from countermand.testing.a2a import SimulatedAgent
from countermand.testing.explorer import search
from countermand.testing.explorer.points import Exploration


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def temporal_server() -> AsyncIterator[LocalTemporal]:
    """One local Temporal for all the tests."""
    async with local_temporal(ui_port=None) as server:
        yield server


@pytest_asyncio.fixture
async def simulated_agent() -> AsyncIterator[SimulatedAgent]:
    """An A2A agent that completes each task at once, until its `behaviour` is changed."""
    async with SimulatedAgent() as agent:
        yield agent


@pytest.fixture
def explore(temporal_server: LocalTemporal) -> Callable[..., Awaitable[Exploration]]:
    """`countermand.testing.explore`, on that server."""
    return partial(search.explore, temporal=temporal_server)
