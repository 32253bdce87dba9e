import asyncio
import json
import re
import socket

import pytest
from temporalio.service import RetryConfig

from countermand import connect
from countermand.gateway.app import Gateway, serving
from countermand.ops.local_server import local_temporal
from tests.gateway import delegations
from tests.gateway.harness import MODULE, envelope, message, ours, state
from tests.support.fleet import eventually

pytestmark = pytest.mark.heavy


def send(sent, method="SendMessage", **more):
    return json.dumps(envelope(method, {"message": sent, **more}))


ORDER = {"item": "tea", "count": 2}
OLD = {"messageId": "m", "role": "user"}
BAD_BODIES = [
    ("", -32700, "empty"),
    ("{", -32700, "line 1"),
    (b"\xff\xff{}", -32700, "UTF-8"),
    ('{"a": NaN}', -32700, "not JSON"),
    ('{"a": "\\ud800"}', -32700, "not JSON"),
    ('{"a": 1e999}', -32600, "too large"),
    ("[]", -32600, "object"),
    ('{"a":' * 33 + "1" + "}" * 33, -32600, "32 levels"),
    ("[" * 100_000, -32600, "32 levels"),
    ("{}", -32600, "jsonrpc"),
    ('{"jsonrpc": "2.0", "id": {}}', -32600, "id"),
    (json.dumps(envelope(7, {})), -32600, "method"),
    (json.dumps(envelope("Explode", {})), -32601, "Explode"),
    (json.dumps(envelope("GetTask", [])), -32602, "params"),
    (json.dumps(envelope("GetTask", {})), -32602, "id"),
    (json.dumps(envelope("GetTask", {"id": 7})), -32602, "id"),
    (json.dumps(envelope("GetTask", {"id": "\0"})), -32001, "no task"),
    (json.dumps(envelope("GetTask", {"id": "x", "historyLength": -1})), -32602, "historyLength"),
    (json.dumps(envelope("ListTasks", {"pageSize": 101})), -32602, "pageSize"),
    (json.dumps(envelope("tasks/cancel", {})), -32602, "id"),
    (json.dumps(envelope("tasks/send", {"id": "x"})), -32602, "message"),
    (send(None), -32602, "message"),
    (send(message(ORDER, messageId="")), -32602, "message.messageId"),
    (send(message(ORDER, parts=[])), -32602, "message.parts"),
    (send(message(ORDER, parts="text")), -32602, "message.parts"),
    (send(message(ORDER, parts=[{}])), -32602, "message.parts[0]"),
    (send(message(ORDER, parts=[{"data": ORDER}] * 2)), -32602, "several"),
    (send(message(ORDER, parts=[{"url": "http://127.0.0.1:1"}])), -32005, "message.parts[0]"),
    (send(message({"item": "tea", "count": "many"})), -32602, "count"),
    (send(message("two teas")), -32602, "not JSON"),
    (send(message(ORDER), metadata={"countermand": {"deadline": 5}}), -32602, "deadline"),
    (send(message(ORDER), configuration={"taskPushNotificationConfig": {"url": "x"}}), -32003, ""),
    (send(OLD, "message/send"), -32602, "message.parts"),
    (send(OLD | {"parts": [7]}, "message/stream"), -32602, "message.parts[0]"),
    (send(OLD | {"parts": [{"file": {"bytes": "A"}}]}, "message/send"), -32602, "base64"),
]


async def test_a_bad_body_gets_the_protocols_error_with_its_field_and_starts_nothing(site):
    await site.open(worker=False)
    shop = site.caller("order")
    for body, code, words in BAD_BODIES:
        response = await shop.post(content=body)
        error = response.json()["error"]
        assert (error["code"], words in error["message"]) == (code, True), (body[:200], error)
        assert not re.search(r"Traceback|pydantic|\.py|\w+Request\b(?!\")|\\n", response.text)
    for body, words in (("", "empty"), ("{}", "message"), ('{"message": 1}', "message")):
        response = await shop.post("/message:send", content=body)
        assert (response.status_code, words in response.json()["error"]["message"]) == (400, True)
    assert (await shop.post("/v1/tasks:cancel")).json()["error"]["code"] == -32700
    xml = {"Content-Type": "text/xml"}
    assert (await shop.post("/message:send", content="<a/>", headers=xml)).status_code == 415
    assert (await shop.post("/nothing")).status_code == 404
    assert (await site.caller("fanout").post(json={})).status_code == 404
    future = site.caller("order", **{"A2A-Version": "2.0"})
    assert (await future.refused("GetTask", id="x")).code == -32009
    started = await shop.post(
        content=send(message(ORDER), configuration={"returnImmediately": True}).encode("utf-16")
    )
    assert [task["id"] for task in await shop.lists(1)] == [started.json()["result"]["task"]["id"]]


async def test_a_body_over_the_limit_is_refused_whether_or_not_it_says_its_size(site):
    async def pieces():
        for _ in range(3):
            yield b" " * 1024

    site.config["max_body_bytes"] = 2048
    await site.open(worker=False)
    for content in (b" " * 2049, pieces()):
        response = await site.caller("echo").post(content=content)
        assert (response.status_code, "2,048" in response.text) == (413, True)


async def test_streams_over_the_limit_are_refused_and_a_cancel_still_gets_through(site):
    site.config["max_streams"] = 1
    await site.open(worker=False)
    echo = site.caller("echo")

    async def is_full(wanted):
        error = await echo.refused("SubscribeToTask", id="nobody")
        return (error.status == 429) == wanted

    async with echo.stream("SendStreamingMessage", message=message("1")) as stream:
        id = (await anext(stream))["task"]["id"]
        assert (await echo.refused("SendMessage", message=message("2"))).status == 429
        assert ours(await echo.cancel(id))["canceling"]
    await eventually(lambda: is_full(False))
    blocked = asyncio.create_task(echo.send("3"))
    await echo.lists(2)
    assert await is_full(True)
    blocked.cancel()
    await eventually(lambda: is_full(False))


async def test_a_gateway_that_stops_ends_its_streams_and_no_run(site, fleet):
    await fleet.serve(delegations)
    async with serving(Gateway(await fleet.client(), delegations.ALL), "127.0.0.1", 0) as url:
        interview = site.caller("interview", url=url)
        id = (await interview.send("hi"))["id"]
        stream = await site.stack.enter_async_context(interview.stream("SubscribeToTask", id=id))
        await anext(stream)
    assert [event async for event in stream] == []
    await site.open(worker=False)
    assert state(await site.caller("interview").send("red", taskId=id)) == "input_required"


@pytest.mark.rare
async def test_it_starts_with_temporal_down_and_answers_503(site):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        process = await site.spawn(MODULE, env={"TEMPORAL_ADDRESS": address})
        assert (await site.http.get(f"{site.url}/healthz")).status_code == 200
        echo = site.caller("echo")
        for response in await asyncio.gather(
            site.http.get(f"{site.url}/readyz"),
            site.http.get(f"{echo.url}/tasks/x"),
            echo.post(content=send(message("1"))),
            echo.post(content=send(OLD | {"parts": [{"text": "1"}]}, "message/stream")),
        ):
            assert (response.status_code, address in response.text) == (503, False)
    process.terminate()
    assert await process.wait() == 0


async def test_it_lists_without_search_attributes_and_is_unready_once_temporal_has_gone(
    site, fleet, monkeypatch
):
    site.config["keys"] = [{"principal": name, "token_env": name} for name in ("ANN", "BO")]
    for name in ("ANN", "BO"):
        monkeypatch.setenv(name, name)
    async with local_temporal(ui_port=None, searchable=False) as server:
        quick = RetryConfig(max_elapsed_time_millis=200)
        client = await connect(
            target_host=server.address, retry_config=quick, config=fleet.config_file
        )
        gateway = serving(Gateway(client, delegations.ALL), "127.0.0.1", 0)
        url = await site.stack.enter_async_context(gateway)
        ann, bo = (site.caller("echo", name, url) for name in ("ANN", "BO"))
        hers, _ = [await caller.send("1", wait=False) for caller in (ann, bo)]
        await bo.lists(1)
        assert [task["id"] for task in await ann.lists(1)] == [hers["id"]]
        assert (await site.http.get(f"{url}/readyz")).status_code == 200
    assert (await site.http.get(f"{url}/readyz")).status_code == 503
    assert (await ann.refused("CancelTask", id=hers["id"])).status == 503
