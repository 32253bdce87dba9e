"""Tokens in the shapes that real issuers give them, and an issuer that goes down."""

import asyncio
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from starlette.responses import HTMLResponse, JSONResponse

from countermand.gateway import signing_keys
from countermand.testing.loopback import Loopback
from tests.support.fleet import eventually

pytestmark = pytest.mark.heavy

KEYS = {id: rsa.generate_private_key(65537, 2048) for id in ("old", "new")}


class Issuer:
    def __init__(self):
        self.published, self.broken, self.asked = ["old"], None, 0
        self.answering = asyncio.Event()
        self.answering.set()

    async def __call__(self, scope, receive, send):
        self.asked += 1
        await self.answering.wait()
        as_jwk = jwt.algorithms.RSAAlgorithm.to_jwk
        keys = [as_jwk(KEYS[id].public_key(), as_dict=True) | {"kid": id} for id in self.published]
        await (self.broken or JSONResponse({"keys": keys}))(scope, receive, send)


@pytest.fixture
async def issuer(site):
    async with Loopback(issuer := Issuer()) as server:
        site.config["jwt"] = {"jwks_url": server.url, "issuer": "us", "audience": ["api", "app"]}
        yield issuer
        issuer.answering.set()


def token(key="old", **claims):
    claims = {"iss": "us", "sub": "ann", "exp": time.time() + 600, **claims}
    return jwt.encode(claims, KEYS[key], "RS256", headers={"kid": key})


async def status(site, key="old", **claims):
    caller = site.caller("echo", token(key, **(claims or {"aud": "api", "scp": "agents:read"})))
    return (await caller.refused("GetTask", id="nobody")).status


async def test_entras_roles_count_beside_its_scopes(site, issuer):
    await site.open(worker=False)
    daemon = site.caller("echo", token(aud="api", roles=["agents:run"], tid="ours"))
    id = (await daemon.send("1", wait=False))["id"]
    person = site.caller("echo", token(aud="api", scp="User.Read", roles=["agents:read"]))
    assert (await person.rpc("GetTask", id=id))["id"] == id
    assert await status(site, aud="api", roles=["Reader of agents:read"]) == 403
    assert await status(site, aud="api", roles=["agents:read"], iss="another tenant") == 401


async def test_cognitos_client_id_stands_for_the_audience(site, issuer):
    site.config["jwt"]["scope_prefix"] = "shop/"
    await site.open(worker=False)
    access = {"token_use": "access", "client_id": "app", "scope": "shop/agents:read"}
    assert await status(site, **access) == 200
    assert await status(site, **access | {"client_id": "ap"}) == 401
    assert await status(site, **access | {"aud": "another service"}) == 401
    assert await status(site, scope="shop/agents:read") == 401
    assert await status(site, **access | {"scope": "bank/agents:read agents:read"}) == 403


@pytest.mark.parametrize("reply", [JSONResponse({}, 500), HTMLResponse("<p>"), JSONResponse({})])
async def test_known_keys_outlast_an_outage(site, issuer, monkeypatch, reply):
    monkeypatch.setattr(signing_keys, "FRESH", 0)
    monkeypatch.setattr(signing_keys, "PAUSE", 0)
    await site.open(worker=False)
    assert await status(site) == 200
    issuer.broken = reply
    assert (await status(site), await status(site, "new"), issuer.asked) == (200, 503, 3)

    issuer.answering.clear()
    assert [await status(site) for _ in range(3)] == [200] * 3
    await eventually(lambda: issuer.asked == 4)
    issuer.answering.set()
    monkeypatch.setattr(signing_keys, "KEPT", 0)
    assert await status(site) == 503

    monkeypatch.setattr(signing_keys, "KEPT", 600)
    issuer.broken, issuer.published = None, ["new"]
    assert (await status(site, "new"), await status(site, "old")) == (200, 401)


async def test_unknown_keys_do_not_flood_the_issuer(site, issuer, monkeypatch):
    monkeypatch.setattr(signing_keys, "PAUSE", 600)
    await site.open(worker=False)
    for _ in range(2):
        assert set(await asyncio.gather(*(status(site, "new") for _ in range(5)))) == {401}
    assert issuer.asked == 1


async def test_a_tenants_token_is_refused_unless_the_config_names_its_issuer(site, issuer):
    del site.config["jwt"]["issuer"]
    await site.open(worker=False)
    assert await status(site) == 200
    reply = await site.caller("echo", token(aud="api", tid="any tenant")).post(json={})
    assert (reply.status_code, "gateway.jwt.issuer" in reply.text) == (401, True)
