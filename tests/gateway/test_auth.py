import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.responses import JSONResponse

from countermand import ConfigError, UsageError
from countermand.gateway.app import Gateway, serving
from countermand.gateway.auth import Authenticator
from countermand.settings.config import load
from countermand.testing.loopback import Loopback
from tests.gateway.harness import message, ours, state

pytestmark = pytest.mark.heavy

SECRET = "a secret that is long enough for HS256"
ODD = "o'brien\\' OR '1'='1 \"é\""


@pytest.fixture
def keys(site, monkeypatch):
    """Each token is the name of its variable."""
    people = {
        "ANN": ("o'ann", ["agents:run", "agents:read"]),
        "ODD": (ODD, ["agents:run", "agents:read"]),
        "READER": ("o'ann", ["agents:read"]),
        "RUNNER": ("o'ann", ["agents:run"]),
        "ADMIN": ("root", ["agents:admin"]),
    }
    site.config["keys"] = []
    for token, (principal, scopes) in people.items():
        monkeypatch.setenv(token, token)
        site.config["keys"].append({"principal": principal, "token_env": token, "scopes": scopes})


def claims(**changes):
    given = {"sub": "ann", "scope": "agents:run agents:read", "exp": time.time() + 600, **changes}
    return {name: value for name, value in given.items() if value is not None}


async def status_with(site, token):
    return (await site.caller("echo", token).refused("GetTask", id="nobody")).status


async def test_a_principal_sees_and_cancels_only_its_own_tasks(site, keys, receiver):
    await site.open()
    ann, other, admin = (site.caller("interview", token) for token in ("ANN", "ODD", "ADMIN"))
    same = {"contextId": "c", "messageId": "m"}
    id, others = (await ann.send("hi", **same))["id"], (await other.send("hi", **same))["id"]
    for method, params in {
        "GetTask": {"id": id},
        "CancelTask": {"id": id},
        "SubscribeToTask": {"id": id},
        "SendMessage": {"message": message("red", taskId=id)},
        "CreateTaskPushNotificationConfig": {"taskId": id, "url": receiver.url},
        "ListTaskPushNotificationConfigs": {"taskId": id},
        "DeleteTaskPushNotificationConfig": {"taskId": id, "id": "x"},
    }.items():
        assert (await other.refused(method, **params)).code == -32001
    await admin.lists(2)
    assert [task["id"] for task in await other.lists(1)] == [others]
    assert [task["id"] for task in await ann.lists(1, contextId="c")] == [id]
    assert ours(await ann.reads(id, "input_required"))["questions"][0]["text"] == "Colour?"
    await admin.cancel(id)
    assert ours(await ann.reads(id, "canceled"))["reason"]["by"] == "root"


async def test_the_id_of_anothers_task_cannot_be_chosen(site, fleet, keys):
    await site.open()
    sent = {"id": fleet.queue, "message": {"role": "user", "parts": [{"text": "1"}]}}
    await site.caller("echo", "ANN").rpc("tasks/send", **sent)
    assert (await site.caller("echo", "ODD").refused("tasks/send", **sent)).code == -32602


async def test_each_operation_needs_a_token_and_its_scope(site, keys):
    await site.open(worker=False)
    for token in (None, "wrong"):
        response = await site.caller("echo", token).post(json={})
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    reader, runner = site.caller("echo", "READER"), site.caller("echo", "RUNNER")
    id = (await runner.send("1", wait=False))["id"]
    assert (await runner.refused("GetTask", id=id)).status == 403
    assert (await runner.refused("tasks/resubscribe", id=id)).status == 403
    assert (await reader.refused("CancelTask", id=id)).status == 403
    assert (await reader.post("/message:send", json={"message": message("1")})).status_code == 403
    assert not ours(await reader.rpc("GetTask", id=id))["canceling"]


async def test_the_principal_is_the_by_whatever_the_caller_claims(site, keys):
    await site.open()
    ann = site.caller("interview", "ANN", **{"X-User-ID": "root"})
    id = (await ann.send("hi"))["id"]
    await ann.cancel(id, reason={"code": "superseded", "by": "root"})
    assert ours(await ann.reads(id, "canceled"))["reason"]["by"] == "o'ann"


async def test_an_anonymous_caller_is_who_it_says_and_no_admin(site, fleet):
    await site.open()
    caller = site.caller("interview", **{"X-User-ID": "bo"})
    id = (await caller.send("hi"))["id"]
    await caller.cancel(id)
    assert ours(await caller.reads(id, "canceled"))["reason"]["by"] == "bo"
    owned = await fleet.start("interview", principal="bo")
    assert (await caller.refused("GetTask", id=owned.id)).code == -32001
    early = {"countermand": {"before_start": True}}
    assert (await caller.refused("CancelTask", id="unused", metadata=early)).status == 403


async def test_only_an_admin_cancels_before_the_start(site, fleet, keys, agent):
    await site.open()
    ann, admin, id = site.caller("relay", "ANN"), site.caller("relay", "ADMIN"), fleet.queue
    early = {"countermand": {"before_start": True}}
    assert (await ann.refused("CancelTask", id=id, metadata=early)).status == 403
    assert (await admin.refused("CancelTask", id=id)).code == -32001
    assert state(await admin.cancel(id, before_start=True)) == "canceled"
    task = await ann.rpc("tasks/send", id=id, message={"role": "user", "parts": [{"text": "go"}]})
    assert (state(task), ours(task)["reason"]["by"], agent.tasks) == ("canceled", "root", [])


async def test_a_jwt_is_checked_against_the_secret(site, monkeypatch):
    monkeypatch.setenv("SECRET", SECRET)
    site.config["jwt"] = {"secret_env": "SECRET", "issuer": "us"}
    await site.open(worker=False)

    def token(key=SECRET, algorithm="HS256", **changes):
        return jwt.encode(claims(**{"iss": "us", **changes}), key, algorithm)

    id = (await site.caller("echo", token()).send("1", wait=False))["id"]
    assert await site.caller("echo", token(scope=None, scp=["agents:read"])).rpc("GetTask", id=id)
    assert (await site.caller("echo", token(sub="bo")).refused("GetTask", id=id)).code == -32001
    assert await status_with(site, token(scope="other")) == 403
    for bad in (
        token(key=SECRET[::-1]),
        token(key=None, algorithm="none"),
        token(exp=time.time() - 600),
        token(exp=None),
        token(sub=None),
        token(sub=""),
        token(iss="them"),
        token(aud="another service"),
    ):
        assert await status_with(site, bad) == 401


async def test_a_jwt_is_checked_against_the_issuers_published_keys(site):
    key, stranger = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    public = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "1"}

    def token(key, algorithm="ES256", aud="gateway"):
        return jwt.encode(claims(aud=aud), key, algorithm, headers={"kid": "1"})

    async with Loopback(JSONResponse({"keys": [public]})) as issuer:
        site.config["jwt"] = {"jwks_url": issuer.url, "audience": "gateway"}
        await site.open(worker=False)
        assert await status_with(site, token(key)) == 200
        for bad in (token(stranger), token(key, aud="other"), token(SECRET, "HS256"), "a.b.c"):
            assert await status_with(site, bad) == 401
    await site.open(worker=False)
    assert await status_with(site, token(key)) == 503


async def test_with_no_auth_it_stays_on_loopback_and_ignores_web_pages(site, fleet):
    with pytest.raises(UsageError, match=r"only on loopback.*gateway\.keys"):
        async with serving(Gateway(await fleet.client(), []), "0.0.0.0", 0):
            pass
    await site.open(worker=False)
    for headers in ({"Origin": "https://page.test"}, {"Origin": "null"}, {"Host": "page.test"}):
        assert (await site.caller("echo", **headers).refused("GetTask", id="x")).status == 403


@pytest.mark.parametrize(
    ("section", "fault"),
    [
        ("keys:\n  - {principal: a, token_env: UNSET}", ":3: gateway.keys.0.token_env: the var"),
        ("keys:\n  - {principal: a, token_env: SHORT, scopes: [run]}", ":3: .*'agents:run'"),
        ("keys: [{principal: a, token_env: SHORT}, {principal: b, token_env: SHORT}]", "same"),
        ("jwt: {secret_env: SHORT}", "at least 32 bytes"),
        ("jwt: {jwks_url: 'http://127.0.0.1:1'}", "needs audience"),
        ("webhooks: ['*.example.test']", "gateway.webhooks.0: must be an http"),
    ],
)
def test_a_mistake_in_the_config_is_named_with_its_line(tmp_path, monkeypatch, section, fault):
    monkeypatch.setenv("SHORT", "short")
    (path := tmp_path / "countermand.yaml").write_text(f"gateway:\n  {section}\n")
    with pytest.raises(ConfigError, match=fault):
        Authenticator(load(path))


async def test_a_bulk_cancel_reaches_only_the_callers_own_runs_unless_it_is_an_admin(site, keys):
    await site.open()
    labels = {"labels": {"the_tenant": "acme"}}
    ann, other = (site.caller("interview", token) for token in ("ANN", "ODD"))
    mine, theirs = [
        await each.send("hi", metadata={"countermand": labels}) for each in (ann, other)
    ]
    assert ours(mine)["labels"] == labels["labels"]

    async def post(token, body, path="/runs:cancel"):
        headers = {"Authorization": f"Bearer {token}"}
        return await site.http.post(site.url + path, json=body, headers=headers)

    refusals = [
        await post("nobody", labels),
        await post("READER", labels),
        await post("ANN", labels | {"block": True}),
        await post("ANN", labels, "/runs:unblock"),
        await post("ANN", {"lables": labels["labels"]}),
        await post("ANN", {}),
    ]
    assert [each.status_code for each in refusals] == [401, 403, 403, 403, 400, 400]
    reply = await post("ANN", labels | {"reason": "done"})
    assert reply.json() == {"runs": [{"id": mine["id"], "answer": "accepted"}]}
    reason = ours(await ann.reads(mine["id"], "canceled"))["reason"]
    assert (reason["code"], reason["by"]) == ("done", "o'ann")
    assert state(await other.rpc("GetTask", id=theirs["id"])) == "input_required"
    assert [run["id"] for run in (await post("ADMIN", labels)).json()["runs"]] == [theirs["id"]]
    await other.reads(theirs["id"], "canceled")
