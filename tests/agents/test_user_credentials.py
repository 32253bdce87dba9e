"""Each run calls agents as its own user, by the log of a proxy that stands in front of them."""

import asyncio
import itertools
import logging
from collections import defaultdict
from typing import ClassVar

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import StreamingResponse

from countermand import ConfigError, Saga, delegation
from countermand.adapters import Adapter, Task
from countermand.client import listing_lag
from countermand.settings import visibility_reads
from countermand.testing import Behaviour, SimulatedACPAgent
from countermand.testing.loopback import Loopback
from countermand.worker.tasks import pool
from tests.agents.mcp.servers import COMMAND, over_http, tool
from tests.support.fleet import eventually, shown

pytestmark = pytest.mark.heavy

HERE = "tests.agents.test_user_credentials"
USERS = ("ann", "bob")
_serial = itertools.count()


async def as_header(principal, labels, agent):
    if principal not in USERS:
        raise PermissionError(f"the vault refused s3cret-{principal}")
    return {
        "Authorization": f"Bearer s3cret-{principal}-{labels['tenant']}-{agent}.{next(_serial)}"
    }


def as_variable(principal, labels, agent):
    return {"USERS_KEY": f"s3cret-{principal}"}


def takes_nothing():
    return {}


class Proxy(Loopback):
    """It gives each token's owner a cookie, as a balancer would."""

    def __init__(self, target):
        super().__init__(self.serve)
        self.target, self.requests = target, []

    async def serve(self, scope, receive, send):
        request = Request(scope, receive)
        body, token = await request.body(), request.headers.get("authorization", "")
        owner = token.removeprefix("Bearer s3cret-").partition(".")[0]
        self.requests.append((owner, request.cookies.get("owner"), body.decode(), token))
        url = httpx.URL(self.target).copy_with(path=request.url.path)
        headers = {name: value for name, value in request.headers.items() if name != "host"}
        async with (
            httpx.AsyncClient(trust_env=False, timeout=None, verify=False) as client,
            client.stream(request.method, url, content=body, headers=headers) as reply,
        ):
            response = StreamingResponse(reply.aiter_raw(), reply.status_code, reply.headers)
            response.set_cookie("owner", owner)
            await response(scope, receive, send)

    def owners(self, text):
        return {owner for owner, _, body, _ in self.requests if text in body}


@pytest.fixture
async def proxy(fleet, agent):
    async with Proxy(agent.url) as proxy:
        entry = {"a2a": proxy.url, "dialect": "jsonrpc-1.0", "credentials": f"{HERE}:as_header"}
        fleet.config["agents"]["agent"] = entry | {"endpoint": proxy.url}
        yield proxy


@delegation
async def errand(saga: Saga, message: dict) -> str:
    return (await saga.delegate("agent", message, undo={"take back": saga.principal})).text


@delegation
async def above(saga: Saga, message: dict) -> str:
    return await saga.delegate(errand, message)


def start(fleet, who, message, delegation=errand):
    return fleet.start(delegation, message, principal=who, labels={"tenant": "acme"}, grace=1)


async def assert_no_secret_in_histories(fleet):
    temporal = (await fleet.client()).temporal
    await listing_lag.catch_up_to_now(temporal)
    async for run in visibility_reads.workflows(temporal, f"TaskQueue = '{fleet.queue}'"):
        history = await temporal.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
        assert not any(b"s3cret" in event.SerializeToString() for event in history.events)


@pytest.mark.parametrize("end", ["cancel", "bulk", "terminate"])
async def test_the_send_the_stop_and_the_undo_are_all_the_users_own(
    fleet, agent, proxy, caplog, monkeypatch, end
):
    caplog.set_level(logging.DEBUG, "countermand")
    monkeypatch.setattr(pool, "_IDLE", 0.01)
    agent.behaviour, agent.when = Behaviour(then="wait"), {"take back": Behaviour()}
    await fleet.serve(above, errand)
    client, top = await fleet.client(), errand if end == "terminate" else above
    runs = [await start(fleet, who, {"for": who}, top) for who in USERS]
    tasks = {}
    for who, run in zip(USERS, runs, strict=True):
        outcome = await shown(run, lambda outcome: outcome.artifacts)
        tasks[who] = (outcome.children[0].children or outcome.children)[0].task_id
    if end == "bulk":
        await client.cancel_all(labels={"tenant": "acme"}, block=True)
    for run in runs if end != "bulk" else ():
        await (run.cancel() if end == "cancel" else (await fleet.handle(run)).terminate())

    async def all_are_clean():
        await client.sweep()
        return all([(await run.show()).clean for run in runs])

    await eventually(all_are_clean)
    for who in USERS:
        own = {f"{who}-acme-agent"}
        assert proxy.owners(tasks[who]) == proxy.owners(f'"for":"{who}"') == own
        assert proxy.owners(f'"take back":"{who}"') == own
    assert all(cookie in (None, owner) and owner for owner, cookie, *_ in proxy.requests)
    assert len({token for *_, token in proxy.requests}) == len(proxy.requests)
    assert not agent.working and "s3cret" not in caplog.text
    await assert_no_secret_in_histories(fleet)


async def test_a_user_whom_the_provider_refuses_sends_nothing(fleet, proxy):
    outcome = await (await start(fleet, "eve", {"for": "eve"})).outcome()
    assert f"{HERE}:as_header raised PermissionError, for 'eve'" in outcome.error
    assert outcome.clean and not proxy.requests
    await assert_no_secret_in_histories(fleet)


@delegation
async def once(saga: Saga, message: dict) -> str:
    return (await saga.delegate("agent", message)).text


async def test_an_mcp_server_has_a_session_for_each_user(fleet, tmp_path):
    async with (
        over_http(COMMAND, tmp_path / "log") as served,
        Proxy(served.settings["mcp"]) as proxy,
    ):
        entry = {"mcp": f"{proxy.url}/mcp", "version": "2025-11-25"}
        fleet.config["agents"]["agent"] = entry | {"credentials": f"{HERE}:as_header"}
        async with fleet.serving(once):
            for who in (*USERS, "eve"):
                run = await start(fleet, who, tool("reserve", name=f"room of {who}"), once)
                outcome = await run.outcome()
    assert outcome.clean and "raised PermissionError, for 'eve'" in outcome.error
    assert [proxy.owners(f"room of {who}") for who in USERS] == [{f"{u}-acme-agent"} for u in USERS]
    assert len(proxy.owners('"initialize"')) == 2 and not proxy.owners("room of eve")


@pytest.mark.parametrize("protocol", ["acp", "mcp"])
async def test_a_command_gets_them_in_its_environment(fleet, tmp_path, protocol):
    log, seen = tmp_path / "log", tmp_path / "seen"
    commands = {
        "acp": SimulatedACPAgent(log, "reveal:USERS_KEY").command,
        "mcp": [*COMMAND, str(log)],
    }
    command = ["sh", "-c", f'echo "$USERS_KEY" >> {seen}; exec "$@"', "sh", *commands[protocol]]
    fleet.config["agents"]["agent"] = {protocol: command, "credentials": f"{HERE}:as_variable"}
    outcome = await (await start(fleet, "ann", tool("reserve", name="x"), once)).outcome()
    assert outcome.state == "completed" and set(seen.read_text().split()) == {"s3cret-ann"}
    await assert_no_secret_in_histories(fleet)


class Keyed(Adapter):
    kind = "keyed"
    keys: ClassVar = defaultdict(set)
    stopped: ClassVar = set()

    async def start(self, request):
        self.keys[request.data["for"]].add((await self.credentials())["USERS_KEY"])
        return request.data["for"]

    async def read(self, task_id):
        self.keys[task_id].add((await self.credentials())["USERS_KEY"])
        return Task(state="canceled" if task_id in self.stopped else "working", text="so far")

    async def cancel(self, task_id):
        self.keys[task_id].add((await self.credentials())["USERS_KEY"])
        self.stopped.add(task_id)


async def test_an_adapter_asks_for_those_of_the_user_that_it_serves(fleet):
    fleet.config["agents"]["agent"] = {"keyed": {}, "credentials": f"{HERE}:as_variable"}
    await fleet.serve(once, Keyed)
    runs = await asyncio.gather(*(start(fleet, who, {"for": who}, once) for who in USERS))
    for run in runs:
        await shown(run, lambda outcome: outcome.artifacts)
        await run.cancel()
        assert (await run.outcome()).clean
    assert Keyed.keys == {who: {f"s3cret-{who}"} for who in USERS}


async def only_twice(principal, labels, agent):
    if next(Hasty.asked) >= (0 if principal == "eve" else 2):
        raise ConnectionError
    return {"USERS_KEY": "s3cret"}


class Hasty(Keyed):
    """It starts its job with one request, and then makes others."""

    kind = "hasty"

    async def start(self, request):
        await self.credentials()
        self.started.append(request.key)
        await self.credentials()
        await self.credentials()


@pytest.mark.parametrize(("who", "starts"), [("eve", 0), ("ann", 1)])
async def test_a_refusal_inside_an_adapters_start_does_not_show_that_nothing_began(
    fleet, who, starts
):
    Hasty.asked, Hasty.started = itertools.count(), []
    entry = {"hasty": {}, "credentials": f"{HERE}:only_twice", "look_up_for": 0.1}
    fleet.config["agents"]["agent"] = entry
    await fleet.serve(once, Hasty)
    outcome = await (await start(fleet, who, {"for": who}, once)).outcome()
    assert (len(Hasty.started), outcome.clean) == (starts, not starts)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("missing", "raised AttributeError"), ("takes_nothing", r"\(principal, labels, agent\)")],
)
async def test_a_worker_does_not_start_with_a_provider_that_cannot_work(fleet, name, complaint):
    fleet.config["agents"]["agent"]["credentials"] = f"{HERE}:{name}"
    with pytest.raises(ConfigError, match=f"agents.agent.credentials: .*{complaint}"):
        await fleet.serve(once)
