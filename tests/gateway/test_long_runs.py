"""Tasks whose runs continue as new, or outlast what Temporal keeps of them."""

import pytest

from countermand import Saga, delegation
from countermand.client.rpc import describe
from countermand.gateway.app import Gateway, serving
from tests.gateway.harness import RpcError, message, result, said, state
from tests.support.fleet import eventually
from tests.support.retention import expire
from tests.support.steps import do

pytestmark = pytest.mark.heavy

SAME = {"messageId": "m1", "contextId": "c1"}


@delegation
async def survey(saga: Saga, text: str) -> str:
    if not text.startswith("again"):
        await do(saga, "secret")
        await saga.continue_as_new("again " + await saga.ask("First?"))
    return text + await saga.ask("Second?")


@delegation
async def doomed(saga: Saga, text: str) -> None:
    await do(saga, text)
    raise ValueError("on purpose")


@pytest.fixture
async def temporal_client(site):
    await site.fleet.serve(survey, doomed)
    client = await site.fleet.client()
    gateway = Gateway(client, [survey, doomed])
    site.url = await site.stack.enter_async_context(serving(gateway, "127.0.0.1", 0))
    return client.temporal


async def continued(caller, text):
    task = await caller.send(text, **SAME)
    second = await caller.send("a", taskId=task["id"], messageId="m2", contextId="c1")
    assert said(second) == "Second?"
    return task, second


async def expire_first(temporal, task):
    await expire(temporal, task["id"], (await describe(temporal, task["id"])).raw_info.first_run_id)


@pytest.mark.parametrize("size", [5, 50_000])
async def test_history_is_the_callers_message_and_never_the_ledger(
    site, temporal_client, book, size
):
    caller, text = site.caller("survey"), "x" * size
    task, second = await continued(caller, text)
    assert second["history"] == task["history"] and task["history"][0]["parts"] == [{"text": text}]
    assert second["status"]["timestamp"] == task["status"]["timestamp"]
    await expire_first(temporal_client, task)
    read = await caller.rpc("GetTask", id=task["id"])
    assert read.get("history") == (task["history"] if size < 100 else None)


async def test_a_repeat_is_told_from_another_message_in_any_history(site, temporal_client, book):
    caller = site.caller("survey")
    task, _ = await continued(caller, "hello")
    for is_past_retention in (False, True):
        if is_past_retention:
            await expire_first(temporal_client, task)
        again = await caller.send("a", taskId=task["id"], messageId="m2", contextId="c1")
        assert (state(again), said(again)) == ("input_required", "Second?")
        assert (await caller.send("hello", **SAME))["id"] == task["id"]
        refusal = await caller.refused("SendMessage", message=message("other", **SAME))
        assert "already used" in str(refusal)
    assert result(await caller.send("b", taskId=task["id"])) == "again ab"


async def test_an_answers_key_counts_once_though_the_run_has_continued(site, temporal_client, book):
    task = await site.caller("survey").send("hello")
    run = (await site.fleet.client()).run(task["id"])

    async def asks_again():
        return [each.text for each in (await run.show()).questions] == ["Second?"]

    await run.answer("a", key="k")
    await eventually(asks_again)
    await run.answer("a", key="k")
    await run.answer("b")
    assert (await run.outcome()).result == "again ab"


async def test_the_id_of_an_unclean_task_stays_taken_past_retention(site, temporal_client, book):
    book.failing.add("-card")
    caller = site.caller("doomed")
    task = await caller.send("card", **SAME)
    await (await site.fleet.client()).run(task["id"]).retry()
    await expire(temporal_client, task["id"])
    with pytest.raises(RpcError, match="already used"):
        await caller.send("card", **SAME)
    assert book.log == ["+card"]
