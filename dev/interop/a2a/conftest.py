"""`real` is one of the agents in `AGENTS` or `OTHERS`, chosen by indirect parametrization."""

from contextlib import AsyncExitStack

import pytest

from dev.interop.a2a.agents import AGENTS, KEY, KEY_VARIABLE, OTHERS, RealAgent, serving
from tests.conftest import book, temporal  # noqa: F401
from tests.support.fleet import Fleet


def pytest_itemcollected(item):
    # The first test of a server also installs it.
    item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
async def server(tmp_path_factory):
    """Starts each server when it is first wanted."""
    started = {}
    async with AsyncExitStack() as stack:

        async def start(name):
            if name not in started:
                folder = tmp_path_factory.mktemp(name)
                started[name] = await stack.enter_async_context(serving(name, folder))
            return started[name]

        yield start


@pytest.fixture
def connect(server, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)

    async def connect(agent):
        name, path, settings, dialect = (AGENTS | OTHERS)[agent]
        url, work_log = await server(name)
        return RealAgent(agent, {"a2a": url + path, **settings}, dialect, work_log)

    return connect


@pytest.fixture
async def real(request, connect):
    return await connect(request.param)


@pytest.fixture
async def fleet(temporal, tmp_path):  # noqa: F811
    async with Fleet(temporal, tmp_path, {}) as fleet:
        yield fleet
