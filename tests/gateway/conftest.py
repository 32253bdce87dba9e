import contextlib

import pytest

from tests.gateway.harness import Receiver, Site, client


@pytest.fixture
async def site(fleet):
    async with client() as http, contextlib.AsyncExitStack() as stack:
        yield Site(fleet, http, stack)


@pytest.fixture
async def receiver(site):
    """A webhook, of which all below /hooks is on the allow-list."""
    receiver = Receiver()
    async with receiver.server:
        receiver.url = receiver.server.url + "/hooks"
        site.config["webhooks"] = [receiver.url]
        yield receiver
