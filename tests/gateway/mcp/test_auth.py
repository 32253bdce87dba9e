"""The gateway's auth and ownership, at /mcp."""

import time

import jwt
import pytest
from mcp import MCPError

from tests.gateway import harness
from tests.gateway.mcp.hosts import NEW, User, on_task, open_session, said

pytestmark = pytest.mark.heavy

ORDERS = ("cancel", "undo", "resume")
PING = {"jsonrpc": "2.0", "id": 2, "method": "ping"}


@pytest.fixture
def keys(hosts, monkeypatch):
    """Each principal's token is its name."""
    both = ["agents:run", "agents:read"]
    scopes = {"ann": both, "bob": both, "reader": ["agents:read"], "root": ["agents:admin"]}
    hosts.config["keys"] = [
        {"principal": name, "token_env": f"{name.upper()}_TOKEN", "scopes": allowed}
        for name, allowed in scopes.items()
    ]
    for name in scopes:
        monkeypatch.setenv(f"{name.upper()}_TOKEN", name)


async def test_a_run_is_its_principals_and_an_admins(hosts, keys, era):
    async with hosts.over_http(era, token="ann") as ann:
        id = (await ann.call_tool("interview")).structured_content["id"]
    unknown = f"there is no run '{id}' of yours"
    async with hosts.over_http(era, token="bob") as bob:
        for name, more in [("status", {}), ("answer", {"value": "red"}), ("cancel", {})]:
            assert unknown in said(await bob.call_tool(name, {"id": id, **more}))
        for name in ("undo", "resume"):
            assert unknown in said(await bob.call_tool(name, {"id": id}))
        with pytest.raises(MCPError, match=unknown):
            await bob.read_resource(f"countermand://runs/{id}")
    async with hosts.over_http(NEW, User(), token="bob") as bob:
        with pytest.raises(MCPError, match=unknown):
            await bob.call_tool("interview", request_state=id)
    async with hosts.with_tasks(token="bob") as bob:
        for verb in ("get", "cancel"):
            with pytest.raises(MCPError, match=unknown):
                await on_task(bob, verb, id)
    async with hosts.over_http(era, token="reader") as reader:
        for name, arguments in [("interview", {}), *((n, {"id": id}) for n in ORDERS)]:
            assert "needs the scope agents:run" in said(await reader.call_tool(name, arguments))
    async with hosts.over_http(era, token="root") as root:
        result = await root.call_tool("cancel", {"id": id})
    assert not result.is_error and result.structured_content["reason"]["by"] == "root"


async def test_a_session_needs_a_token_and_is_its_principals(hosts, keys):
    await hosts.open(worker=False)
    async with harness.client() as http:
        session = await open_session(http, hosts.url, Authorization="Bearer ann")
        for token, status in [("ann", 200), ("bob", 404), ("stranger", 401)]:
            headers = session | {"Authorization": f"Bearer {token}"}
            assert (await http.post(hosts.url, json=PING, headers=headers)).status_code == status


async def test_with_no_auth_a_web_page_is_refused(hosts):
    await hosts.open(worker=False)
    async with harness.client() as http:
        reply = await http.post(hosts.url, json=PING, headers={"Origin": "https://example.com"})
    assert reply.status_code == 403 and "Origin" in reply.json()["error"]["message"]


async def test_with_auth_too_a_web_page_needs_a_known_origin(hosts, keys):
    hosts.config["url"] = "https://agents.example.com"
    hosts.config["origins"] = ["https://App.example.com/"]
    await hosts.open(worker=False)
    async with harness.client() as http:
        session = await open_session(http, hosts.url, Authorization="Bearer ann")
        for origin, status in [
            ("https://example.com", 403),
            ("null", 403),
            ("https://agents.example.com", 200),
            ("https://app.example.com", 200),
            ("http://localhost:6274", 200),
        ]:
            reply = await http.post(hosts.url, json=PING, headers=session | {"Origin": origin})
            assert reply.status_code == status


async def test_an_oauth_host_learns_where_to_get_a_token_and_which_scopes(hosts, monkeypatch):
    monkeypatch.setenv("SECRET", secret := "s" * 32)
    issuer = "https://issuer.example"
    hosts.config["jwt"] = {"secret_env": "SECRET", "issuer": issuer, "scope_prefix": "api/"}
    await hosts.open(worker=False)
    where = hosts.url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
    challenge = f'resource_metadata="{where}", scope="api/agents:run api/agents:read"'
    token = jwt.encode({"sub": "ann", "iss": issuer, "exp": time.time() + 600}, secret)
    async with harness.client() as http:
        reply = await http.post(hosts.url, json=PING)
        assert (reply.status_code, reply.headers["www-authenticate"]) == (
            401,
            f"Bearer {challenge}",
        )
        found = (await http.get(where)).json()
        assert (found["resource"], found["authorization_servers"]) == (hosts.url, [issuer])
        reply = await http.post(hosts.url, json=PING, headers={"Authorization": f"Bearer {token}"})
        assert reply.status_code == 403
        assert (reply.json()["id"], reply.json()["error"]["code"]) == (PING["id"], -32600)
        assert reply.headers["www-authenticate"].endswith('error="insufficient_scope"')


async def test_with_only_keys_no_issuer_is_named(hosts, keys):
    await hosts.open(worker=False)
    async with harness.client() as http:
        assert (await http.post(hosts.url, json=PING)).headers["www-authenticate"] == "Bearer"
        where = hosts.url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
        assert (await http.get(where)).status_code == 404
