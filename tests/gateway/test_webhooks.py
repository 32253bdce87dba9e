import logging

import pytest

from countermand.gateway.a2a.app import Gateway
from countermand.gateway.a2a.server import serving
from countermand.testing import Behaviour
from countermand.worker.serve import running
from tests.gateway import delegations
from tests.gateway.harness import message, ours, result, said, state
from tests.support.fleet import eventually

pytestmark = pytest.mark.heavy

CREATE, LIST = "CreateTaskPushNotificationConfig", "ListTaskPushNotificationConfigs"


async def test_the_end_is_retried_until_taken_with_the_gateway_gone_and_no_secret_on_record(
    site, fleet, agent, receiver, caplog
):
    caplog.set_level(logging.DEBUG, logger="temporalio")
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
    for recorded in (id, f"countermand.webhook/{run.run_id}/0"):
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
