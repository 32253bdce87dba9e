import base64
import contextlib
import json
import logging
import re
from functools import partial

import pytest

from countermand.client.rpc import describe
from countermand.gateway.app import Gateway, serving
from countermand.testing import Behaviour
from countermand.worker.serve import running
from countermand.worker.tasks import watches
from tests.gateway import delegations
from tests.gateway.harness import message, ours, result, said, state
from tests.support.fleet import eventually

pytestmark = pytest.mark.heavy

CREATE, LIST = "CreateTaskPushNotificationConfig", "ListTaskPushNotificationConfigs"


KEY = "0123456789abcdef" * 2


async def digest_in(temporal, slot):
    memo = await (await temporal.get_workflow_handle(slot).describe()).memo()
    reference = base64.urlsafe_b64decode(memo["countermand.webhook"]["ref"])
    return re.search(rb"[0-9a-f]{64}", reference)[0].decode()


@pytest.mark.parametrize("store", ["folder", "temporal"])
async def test_the_end_is_retried_until_taken_with_the_gateway_gone_and_no_secret_on_record(
    site, fleet, agent, receiver, caplog, monkeypatch, store
):
    if store == "temporal":
        del fleet.config["store"]
        monkeypatch.setenv("COUNTERMAND_WEBHOOK_KEY", KEY)
    for logger in ("temporalio", "httpx", "httpcore"):
        caplog.set_level(logging.DEBUG, logger=logger)
    agent.behaviour, receiver.status = Behaviour(then="wait"), 307
    hook = {
        "url": f"{receiver.url}/7?key=SECRET-1",
        "token": "SECRET-2",
        "authentication": {"scheme": "Bearer", "credentials": "SECRET-3"},
    }
    client = await fleet.client()
    async with running(client, [delegations]):
        async with serving(Gateway(client, delegations.ALL), "127.0.0.1", 0) as url:
            id = (await site.caller("relay", url=url).send("work", wait=False, hook=hook))["id"]
        await agent.wait_for("chunk", 3)
        await client.run(id).cancel("budget-exceeded")
        await eventually(lambda: "the webhook answered HTTP 307" in caplog.text)
    receiver.status = 200
    monkeypatch.setenv("COUNTERMAND_WEBHOOK_KEY", f"{KEY[::-1]},{KEY}")
    await fleet.serve(delegations)

    path, headers, body = await receiver.post(1)
    assert (path, state(body["task"]), ours(body["task"])["clean"]) == (
        "/hooks/7",
        "canceled",
        True,
    )
    assert body["task"]["artifacts"][0]["parts"] == [{"text": "chunk 1\nchunk 2\nchunk 3\n"}]
    assert headers["x-a2a-notification-token"] == "SECRET-2"
    assert headers["authorization"] == "Bearer SECRET-3"
    run = await client.temporal.get_workflow_handle(id).describe()
    holders = [id, slot := f"countermand.webhook/{run.run_id}/0"]
    if store == "temporal":
        holders.append(f"countermand.value/{await digest_in(client.temporal, slot)}")
    for recorded in holders:
        history = await client.temporal.get_workflow_handle(recorded).fetch_history()
        assert not any(b"SECRET" in event.SerializeToString() for event in history.events)
    assert receiver.turned_away and "SECRET" not in caplog.text


async def test_a_webhook_hears_each_question_and_the_end_once_in_its_owners_version(site, receiver):
    interview = await site.agent("interview")
    id = (await interview.send("hi"))["id"]
    for _ in range(2):
        config = {"url": receiver.url}
        await interview.rpc(
            "tasks/pushNotificationConfig/set", taskId=id, pushNotificationConfig=config
        )
    for number, answer in enumerate(("red", "yes"), 1):
        await receiver.post(number)
        await interview.send(answer, taskId=id)
    await receiver.post(3)
    first, second, last = (body for _, _, body in receiver.posts)
    assert (said(first), said(second)) == ("Colour?", "Sure? (yes / no)")
    assert (last["kind"], last["status"]["state"]) == ("task", "completed")


async def test_configs_are_kept_with_no_worker_up_and_a_deleted_one_is_not_posted_to(
    site, fleet, receiver
):
    await site.open(worker=False)
    echo = site.caller("echo")
    id = (await echo.send("1", wait=False))["id"]
    for name in "abcde":
        await echo.rpc(CREATE, taskId=id, id=name, url=f"{receiver.url}/{name}", token="hush")
    assert "at most 5" in str(await echo.refused(CREATE, taskId=id, id="f", url=receiver.url))
    for name in "aabcd":
        await echo.rpc("DeleteTaskPushNotificationConfig", taskId=id, id=name)
    await echo.rpc(CREATE, taskId=id, id="e", url=f"{receiver.url}/moved")
    await echo.rpc(CREATE, taskId=id, id="f", url=f"{receiver.url}/f", token="hush")
    assert [each["id"] for each in (await echo.rpc(LIST, taskId=id))["configs"]] == ["f", "e"]
    shown = await echo.rpc("GetTaskPushNotificationConfig", taskId=id, id="f")
    assert shown == {"id": "f", "taskId": id, "url": f"{receiver.url}/f"}
    await fleet.serve(delegations)
    await receiver.post(2)
    await echo.rpc(CREATE, taskId=id, url=f"{receiver.url}/late")
    assert result((await receiver.post(3))[2]["task"]) == 1
    assert {path for path, _, _ in receiver.posts} == {"/hooks/moved", "/hooks/f", "/hooks/late"}


async def test_a_webhook_off_the_allow_list_is_refused_before_the_run_starts(site, agent, receiver):
    await site.open(worker=False)
    echo, base = site.caller("echo"), receiver.server.url
    urls = [f"{base}/hooks{tail}" for tail in ("x", "/../x", "/%2e%2e/x", "/%252e%252e/x", "\n")]
    urls += [base, f"{agent.url}/hooks", receiver.url.replace("http://", "http://me@")]
    hooks = [{"url": url} for url in urls] + [{"url": receiver.url, "token": "a\r\nb: c"}]
    for hook in hooks:
        configuration = {"taskPushNotificationConfig": hook, "returnImmediately": True}
        error = await echo.refused("SendMessage", message=message("1"), configuration=configuration)
        assert error.code == -32602
    id = (await echo.send("1", wait=False))["id"]
    assert [task["id"] for task in await echo.lists(1)] == [id]


@pytest.mark.parametrize("store", ["folder", "temporal"])
async def test_the_secrets_of_a_webhook_go_when_it_is_replaced_or_deleted(
    site, fleet, receiver, monkeypatch, store
):
    if store == "temporal":
        del fleet.config["store"]
        monkeypatch.setenv("COUNTERMAND_WEBHOOK_KEY", KEY)
    await site.open(worker=False)
    echo, temporal = site.caller("echo"), (await fleet.client()).temporal
    id = (await echo.send("1", wait=False))["id"]
    slot = f"countermand.webhook/{(await describe(temporal, id)).run_id}/0"

    async def is_gone(digest):
        in_temporal = await describe(temporal, f"countermand.value/{digest}")
        return not (in_temporal or list(fleet.folder.rglob(digest)))

    digests = []
    for token in ("first", "second"):
        await echo.rpc(CREATE, taskId=id, id="a", url=receiver.url, token=token)
        digests.append(await digest_in(temporal, slot))
        assert not await is_gone(digests[-1])
    await echo.rpc("DeleteTaskPushNotificationConfig", taskId=id, id="a")
    for digest in digests:
        await eventually(partial(is_gone, digest))


@pytest.mark.parametrize("key", ["", pytest.param("too short", marks=pytest.mark.rare)])
async def test_a_gateway_with_no_safe_place_for_secrets_says_so(site, fleet, receiver, key):
    del fleet.config["store"]
    done = await fleet.cli("gateway", delegations.__name__, env={"COUNTERMAND_WEBHOOK_KEY": key})
    assert done.code == 2 and "COUNTERMAND_WEBHOOK_KEY" in done.err and "Traceback" not in done.err


@pytest.mark.rare
async def test_dev_keeps_a_webhook_through_a_restart_with_no_setting_and_no_secret_on_disk(
    site, fleet, receiver, tmp_path
):
    del fleet.config["store"]

    @contextlib.asynccontextmanager
    async def dev():
        options = ("--port", 0, "--temporal-port", 0, "--ui-port", 0, "--data", tmp_path / "data")
        process = await fleet.process("dev", delegations.__name__, "--json", *options)
        yield site.caller("interview", url=json.loads(await process.stdout.readline())["gateway"])
        process.terminate()
        await process.wait()

    async with dev() as interview:
        id = (await interview.send("hi", hook={"url": receiver.url, "token": "SECRET"}))["id"]
    async with dev() as interview:
        await interview.rpc("CancelTask", id=id)
        await eventually(lambda: "canceled" in [state(body["task"]) for *_, body in receiver.posts])
    assert receiver.posts[-1][1]["x-a2a-notification-token"] == "SECRET"
    for path in (tmp_path / "data").iterdir():
        assert b"SECRET" not in path.read_bytes() and not path.stat().st_mode & 0o077


async def test_a_webhook_that_waits_long_heartbeats_seldom_and_still_hears_the_end(
    site, fleet, agent, receiver, monkeypatch
):
    monkeypatch.setattr(watches, "PACES", [(0.1, silence) for _, silence in watches.PACES])
    agent.behaviour = Behaviour(then="wait")
    id = (await (await site.agent("relay")).send("work", wait=False, hook={"url": receiver.url}))[
        "id"
    ]
    temporal = (await fleet.client()).temporal
    slot = f"countermand.webhook/{(await describe(temporal, id)).run_id}/0"

    async def has_the_slowest_pace():
        pending = (await describe(temporal, slot)).raw_description.pending_activities
        timeouts = [each.activity_options.heartbeat_timeout.seconds for each in pending]
        return timeouts == [watches.PACES[-1][1]]

    await eventually(has_the_slowest_pace)
    await agent.wait_for("replied")
    agent.release()
    assert state((await receiver.post(1))[2]["task"]) == "completed"
