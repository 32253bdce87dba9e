from unittest.mock import AsyncMock

import pytest

from countermand.client import attributes
from countermand.testing import Behaviour
from tests.gateway.harness import message, ours, result, state

pytestmark = pytest.mark.heavy


def old(text, **fields):
    parts = [{"kind": "text", "text": text}]
    return {"kind": "message", "messageId": "m", "role": "user", "parts": parts, **fields}


async def test_http_json_sends_streams_lists_and_cancels(site, agent):
    agent.behaviour = Behaviour(then="wait")
    relay = await site.agent("relay")
    body = {"message": message("work"), "configuration": {"returnImmediately": True}}
    id = (await relay.post("/message:send", json=body)).json()["task"]["id"]
    await agent.wait_for("started")
    await relay.lists(1)
    assert (await site.http.get(f"{relay.url}/tasks?pageSize=1")).json()["tasks"][0]["id"] == id
    async with site.http.stream("POST", f"{relay.url}/tasks/{id}:subscribe") as stream:
        assert (await relay.post(f"/tasks/{id}:cancel")).status_code == 200
        lines = [line async for line in stream.aiter_lines() if line.startswith("data:")]
    assert "TASK_STATE_CANCELED" in lines[-1] and not agent.working
    assert ours((await site.http.get(f"{relay.url}/tasks/{id}")).json())["clean"]
    assert (await site.http.get(f"{relay.url}/tasks/nobody")).status_code == 404


async def test_a_0_3_stream_ends_with_a_final_event_at_a_question_too(site):
    interview = await site.agent("interview")
    async with interview.stream("message/stream", message=old("hi")) as stream:
        task, *_, last = [event async for event in stream]
    assert (task["kind"], state(last), last["final"]) == ("task", "input-required", True)
    await interview.rpc("message/send", message=old("red", taskId=task["id"]))
    done = await interview.rpc("message/send", message=old("yes", taskId=task["id"]))
    assert result(done) == {"value": ["red", "yes"]}


async def test_agnos_routes_take_its_documented_cancel(site, agent, monkeypatch):
    monkeypatch.setenv("KEY", "the key")
    site.config["keys"] = [{"principal": "os", "token_env": "KEY"}]
    agent.behaviour = Behaviour(then="wait")
    await site.open()
    relay = site.caller("relay", "the key")
    sent = old("work", contextId="agent-session")
    async with relay.stream("message/stream", "/v1/message:stream", message=sent) as stream:
        named = {"id": (await anext(stream))["id"], "contextId": "agent-session"}
        await agent.wait_for("started")
        body = {"jsonrpc": "2.0", "id": "request-1", "method": "tasks/cancel", "params": named}
        reply = (await relay.post("/v1/tasks:cancel", json=body)).json()
        assert reply["id"] == "request-1"
        assert reply["result"].items() >= {**named, "kind": "task"}.items()
        assert state([event async for event in stream][-1]) == "canceled"
    assert not agent.working
    assert state(await relay.rpc("tasks/get", "/v1/tasks:get", **named)) == "canceled"
    assert (await relay.rpc("message/send", "/v1/message:send", message=sent))["id"] == named["id"]


@pytest.fixture
def first(fleet):
    """The params of a `tasks/send`, whose id is this test's own."""
    return lambda text, **more: {
        "id": f"{fleet.queue}-41",
        "sessionId": "session",
        "message": {"role": "user", "parts": [{"type": "text", "text": text}]},
        **more,
    }


async def test_tasks_send_takes_the_callers_id_for_a_repeat_and_for_an_answer(site, agent, first):
    agent.behaviour = Behaviour(chunks=0, then="ask")
    relay = await site.agent("relay")
    for _ in range(2):
        task = await relay.rpc("tasks/send", **first("work"))
        assert (task["id"], task["sessionId"]) == (first("")["id"], "session")
        assert state(task) == "input-required"
        assert task["status"]["message"]["parts"][0]["type"] == "text"
    async with relay.stream("tasks/sendSubscribe", **first("the red one")) as stream:
        *_, last = [event async for event in stream]
    assert (last["id"], state(last), last["final"]) == (task["id"], "completed", True)
    assert [entry.detail for entry in agent.entries("answered")] == ["the red one"]
    assert len(agent.tasks) == 1
    assert "already used" in str(await relay.refused("tasks/send", **first("other work")))
    for id in ("a/child", "countermand.catalog", "x" * 2000, f"relay-{'0' * 16}-{'0' * 24}"):
        assert str(await relay.refused("tasks/send", **first("work", id=id))).startswith("id: ")


async def test_tasks_send_answers_a_delegation_that_takes_no_input(site, first):
    interview = await site.agent("interview")
    for text in ("hi", "red", "yes"):
        task = await interview.rpc("tasks/send", **first(text))
    assert result(task) == {"value": ["red", "yes"]}


@pytest.mark.parametrize("has_labels", [True, False])
async def test_a_context_lists_tasks_whose_ids_were_chosen(site, first, has_labels, monkeypatch):
    if not has_labels:
        known = attributes.Registered(keys=True, labels=False)
        monkeypatch.setattr(attributes, "registered", AsyncMock(return_value=known))
    interview = await site.agent("interview")
    chosen = await interview.rpc("tasks/send", **first("hi"))
    await interview.rpc("tasks/send", **first("hi", id=f"{chosen['id']}-2", sessionId="other"))
    derived = await interview.send("hi", contextId="session")
    await interview.lists(3)
    page = await interview.rpc("ListTasks", contextId="session")
    assert {task["id"] for task in page["tasks"]} == {chosen["id"], derived["id"]}
    assert page["totalSize"] == 2
