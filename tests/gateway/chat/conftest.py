import contextlib

import pytest

from countermand.gateway.app import Gateway, serving
from tests.gateway.chat import delegations
from tests.gateway.chat.pages import Page


class Chats:
    """The gateways of one fleet. Change `config` before the first page."""

    def __init__(self, site, protocol):
        self.site, self.protocol, self.config = site, protocol, site.config
        self.url = None

    @contextlib.asynccontextmanager
    async def gateway(self):
        gateway = Gateway(await self.site.fleet.client(), delegations.ALL)
        async with serving(gateway, "127.0.0.1", 0) as url:
            yield url

    async def another(self):
        return await self.site.stack.enter_async_context(self.gateway())

    async def page(self, name="loop", worker=True, **headers):
        if self.url is None:
            if worker:
                await self.site.fleet.serve(delegations)
            self.url = await self.another()
        return Page(self.site.http, self.url, self.protocol, name, headers=headers)


@pytest.fixture(params=["ag-ui", "ai-sdk"])
def protocol(request):
    return request.param


@pytest.fixture
def chats(site, protocol, book):
    return Chats(site, protocol)
