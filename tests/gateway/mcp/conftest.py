import contextlib

import pytest

from tests.gateway.mcp.hosts import NEW, OLD, Hosts


@pytest.fixture
async def hosts(fleet):
    async with contextlib.AsyncExitStack() as stack:
        yield Hosts(fleet, stack)


@pytest.fixture(params=[OLD, NEW])
def era(request):
    return request.param
