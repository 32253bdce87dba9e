"""The demo uses a real model only when it is told to, and says what is wrong with its server."""

import sys

import pytest
from starlette.responses import PlainTextResponse

from activities.supervisor import http_client
from countermand.ops.local_server import free_port
from countermand.testing import ScriptedModel
from countermand.testing.loopback import Loopback
from dev.demos import real_model

KEY = "sk-0123456789"


@pytest.fixture
def choose(monkeypatch):
    def chosen(url, *arguments):
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setattr(sys, "argv", ["demo", *arguments])
        return real_model.chosen()

    http_client.cache_clear()
    yield chosen
    http_client.cache_clear()


async def refusal(variables):
    with pytest.raises(SystemExit) as raised:
        await real_model.check(variables)
    return str(raised.value)


def test_a_key_and_an_address_in_the_environment_choose_nothing(choose):
    assert choose("http://127.0.0.1:9/v1") is None


@pytest.mark.parametrize(
    "url", ["", "127.0.0.1:9", f"http://me:{KEY}@127.0.0.1:9", "http://127.0.0.1:x"]
)
def test_a_model_needs_an_address_that_can_be_shown(choose, url):
    with pytest.raises(SystemExit, match="OPENAI_BASE_URL") as raised:
        choose(url, "--model", "small")
    assert KEY not in str(raised.value)


async def test_a_server_that_is_down_or_has_another_path_is_named(choose):
    url = f"http://127.0.0.1:{free_port()}/v1"
    assert f"{url} does not answer" in await refusal(choose(url, "--model", "small"))
    async with ScriptedModel() as model:
        await real_model.check(choose(model.url, "--model", "small"))
        assert model.entries("send")[0].detail["model"] == "small"
        assert "ends in /v1" in await refusal(choose(model.url.removesuffix("/v1"), "--real"))


async def test_the_key_follows_no_redirect_takes_no_proxy_and_is_not_printed(choose, monkeypatch):
    async def other(scope, receive, send):
        strays.append(scope["path"])
        await PlainTextResponse("")(scope, receive, send)

    async def moved(scope, receive, send):
        given = dict(scope["headers"])[b"authorization"].decode()
        await PlainTextResponse(given, 307, {"location": elsewhere.url})(scope, receive, send)

    strays = []
    async with Loopback(other) as elsewhere, Loopback(moved) as server:
        for name, value in {"http_proxy": elsewhere.url, "no_proxy": "", "NO_PROXY": ""}.items():
            monkeypatch.setenv(name, value)
        assert "Bearer [key]" in await refusal(choose(server.url, "--model", "small"))
    assert not strays
