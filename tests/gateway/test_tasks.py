import asyncio
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from countermand.testing import Behaviour
from tests.gateway import delegations
from tests.gateway.harness import RpcError, message, ours, result, said, state
from tests.support.fleet import eventually

ORDER = {"item": "tea", "count": 2}


async def test_a_card_is_made_from_the_docstring_and_the_input_type(site):
    url = await site.open(worker=False) + "/a2a/agents/order"
    path = f"{url}/.well-known/agent-card.json"
    card = (await site.http.get(path, headers={"A2A-Version": "1.0"})).json()
    assert card["description"] == "Order something.\n\nIt is never delivered."
    assert card["skills"][0]["description"] == "Order something."
    schema = card["capabilities"]["extensions"][0]["params"]["inputSchema"]
    assert schema == delegations.Order.model_json_schema()
    assert {each["url"] for each in card["supportedInterfaces"]} == {url}
    assert "url" not in card
    old = await site.http.get(path)
    assert (old.json()["url"], old.json()["protocolVersion"]) == (url, "0.3")
    again = await site.http.get(path, headers={"If-None-Match": old.headers["etag"]})
    assert again.status_code == 304


async def test_a_data_part_or_json_text_is_the_input_and_the_task_is_the_run(site, fleet):
    shop = await site.agent("order")
    for sent in (ORDER, '{"item": "tea", "count": 2}'):
        task = await shop.send(sent)
        assert (state(task), result(task), ours(task)["clean"]) == ("completed", ORDER, True)
        assert (await (await fleet.client()).run(task["id"]).show()).result == ORDER
    file, text, _ = task["artifacts"]
    assert file["parts"] == [{"raw": "AP8=", "filename": "label.bin"}]
    assert file["artifactId"] != text["artifactId"]


@pytest.mark.heavy
async def test_a_long_text_beside_the_input_is_in_history_and_not_in_the_memo(site, fleet):
    await site.open()
    caller, parts = site.caller("order"), [{"text": "x" * 70_000}, {"data": ORDER}]
    task = await caller.send("", parts=parts)
    assert (await caller.rpc("GetTask", id=task["id"]))["history"][0]["parts"] == parts
    run = await (await fleet.client()).temporal.get_workflow_handle(task["id"]).describe()
    assert run.raw_info.memo.ByteSize() < 65_535


async def test_history_has_the_first_message_as_it_was_sent(site):
    await site.open(worker=False)
    for name, parts in [
        ("order", [{"data": ORDER}]),
        ("order", [{"text": '{"item": "tea", "count": 2}'}]),
        ("order", [{"text": "Please order"}, {"data": ORDER}, {"text": "x" * 200_000}]),
        ("relay", [{"text": "one"}, {"text": "two"}]),
        ("interview", [{"text": "This delegation takes no input."}]),
    ]:
        caller = site.caller(name)
        task = await caller.send("", wait=False, parts=parts)
        assert (await caller.rpc("GetTask", id=task["id"]))["history"][0]["parts"] == parts


async def test_json_comes_back_exactly_as_it_went_in(site):
    deep = 1
    for _ in range(26):
        deep = {"in": deep}
    value = {"id": 2**63 + 1, "count": 42, "share": 0.5, "none": None, "é": deep}
    echo = await site.agent("echo")
    assert repr(result(await echo.send(value))) == repr(value)
    assert result(await echo.send([1, "two"])) == [1, "two"]
    assert result(await echo.send("not JSON")) == "not JSON"


async def test_a_repeated_send_gives_the_same_task_and_no_second_one(site, agent):
    relay, same = await site.agent("relay"), {"messageId": "m", "contextId": "c"}
    tasks = await asyncio.gather(*(relay.send("once", **same) for _ in range(3)))
    tasks.append(await relay.send("once", **same))
    assert len({task["id"] for task in tasks}) == len(agent.tasks) == 1
    assert {(state(task), task["contextId"]) for task in tasks} == {("completed", "c")}
    error = await relay.refused("SendMessage", message=message("other", **same))
    assert (error.code, "messageId" in str(error)) == (-32602, True)
    assert (await relay.send("once", messageId="m", contextId="d"))["id"] != tasks[0]["id"]


async def test_a_cancel_returns_before_the_cleanup_and_the_task_ends_with_the_evidence(
    site, agent, book
):
    agent.behaviour = Behaviour(then="wait", usd="0.25")
    book.hold("-hold")
    booking = await site.agent("booking")
    id = (await booking.send("a room", wait=False))["id"]
    await agent.wait_for("chunk", 3)
    task = await booking.cancel(id, reason={"code": "user-left", "note": "closed the tab"})
    assert (state(task), ours(task)["canceling"], ours(task)["clean"]) == ("working", True, None)
    await book.reached("-hold")
    task = await booking.cancel(id, reason="another")
    assert (state(task), said(task)) == ("working", "canceling (user-left): closed the tab")
    book.release()

    task = await booking.reads(id, "canceled")
    assert not agent.working and book.log == ["+hold", "-hold"]
    assert ours(task)["reason"] == {
        "code": "user-left",
        "by": "anonymous",
        "note": "closed the tab",
    }
    assert (ours(task)["clean"], ours(task)["usage"]) == (True, {"usd": "0.75"})
    assert [(c["taskId"], c["stop"]) for c in ours(task)["children"]] == [
        (agent.entries("started")[0].task_id, "confirmed")
    ]
    [partial] = task["artifacts"]
    assert partial["parts"] == [{"text": "chunk 1\nchunk 2\nchunk 3\n"}]
    assert ours(partial) == {"source": "helper", "complete": False}
    assert (await booking.cancel(id))["status"] == task["status"]


async def test_a_cancel_is_recorded_and_shown_with_no_worker_up(site, fleet, agent):
    await site.open(worker=False)
    relay = site.caller("relay")
    id = (await relay.send("never", wait=False))["id"]
    assert ours(await relay.cancel(id, reason=[1], stop_by="soon"))["canceling"]
    await fleet.serve(delegations)
    assert ours(await relay.reads(id, "canceled"))["clean"]
    assert not agent.tasks


async def test_a_task_that_ended_or_committed_cannot_be_canceled(site):
    for name, expected in (
        ("echo", "completed"),
        ("broken", "failed"),
        ("committed", "input_required"),
    ):
        caller = await site.agent(name)
        task = await caller.send("1")
        assert state(task) == expected
        assert (await caller.refused("CancelTask", id=task["id"])).code == -32002
    assert state(await caller.send("no", taskId=task["id"])) == "completed"
    assert (await caller.refused("CancelTask", id="nobody")).code == -32001
    assert (await site.caller("echo").refused("GetTask", id=task["id"])).code == -32001


async def test_a_terminated_run_reads_failed_and_not_clean(site, fleet, agent):
    agent.behaviour = Behaviour(then="wait")
    relay = await site.agent("relay")
    id = (await relay.send("work", wait=False))["id"]
    await agent.wait_for("started")
    await (await fleet.client()).temporal.get_workflow_handle(id).terminate()
    task = await relay.reads(id, "failed")
    assert agent.working and ours(task)["clean"] is False and "helper" in ours(task)["detail"]


async def test_the_callers_deadline_cancels_the_run_and_cannot_extend_its_own(site, fleet, agent):
    def due(**later):
        return {"countermand": {"deadline": (datetime.now(UTC) + timedelta(**later)).isoformat()}}

    relay = await site.agent("relay")
    task = await relay.send("late", metadata=due(seconds=-1))
    assert (state(task), ours(task)["reason"]["code"]) == ("canceled", "deadline-exceeded")
    assert not agent.tasks
    before = datetime.now(UTC)
    await relay.send("early", metadata=due(days=9))
    passed_on = datetime.fromisoformat(agent.entries("send")[0].detail["countermand"]["deadline"])
    assert before < passed_on <= datetime.now(UTC) + timedelta(hours=1)


async def test_a_repeated_send_has_less_time_left_and_may_change_no_other_option(site, fleet):
    interview, due = await site.agent("interview"), datetime.now(UTC) + timedelta(minutes=30)

    def send(**ours):
        metadata = {"countermand": {"deadline": due.isoformat(), **ours}}
        return interview.send("a", metadata=metadata, messageId="once", contextId=fleet.queue)

    assert (await send())["id"] == (await send())["id"]
    with pytest.raises(RpcError, match="already used"):
        await send(supersede="key")


async def test_a_newer_send_supersedes_one_with_the_same_key(site):
    interview, key = await site.agent("interview"), {"countermand": {"supersede": "draft"}}
    first = await interview.send("hi", metadata=key)
    assert state(await interview.send("hi", metadata=key)) == "input_required"
    assert ours(await interview.reads(first["id"], "canceled"))["reason"]["code"] == "superseded"


async def test_questions_are_answered_by_messages_and_a_repeat_answers_nothing_more(site):
    interview = await site.agent("interview")
    task = await interview.send("hello")
    assert (state(task), said(task)) == ("input_required", "Colour?")
    to = {"taskId": task["id"], "contextId": task["contextId"]}
    for _ in range(2):
        assert said(await interview.send("no", messageId="a", **to)) == "Sure? (yes / no)"
    error = await interview.refused("SendMessage", message=message("maybe", **to))
    assert (error.code, "yes, no" in str(error)) == (-32602, True)
    for _ in range(2):
        assert result(await interview.send("yes", messageId="b", **to)) == ["no", "yes"]
    assert (await interview.refused("SendMessage", message=message("yes", **to))).code == -32004


async def test_with_several_questions_open_an_answer_must_name_its_own(site):
    panel = await site.agent("panel")
    task = await panel.send("go")
    assert said(task) == "tea/question: tea?\njam/question: jam?"
    assert "several" in str(
        await panel.refused("SendMessage", message=message("x", taskId=task["id"]))
    )
    task = await panel.send({"to": "jam/question", "value": "plum"}, taskId=task["id"])
    assert result(await panel.send("green", taskId=task["id"])) == ["green", "plum"]


@pytest.mark.heavy
@pytest.mark.rare
async def test_a_list_has_pages_and_filters(site):
    interview = await site.agent("interview")
    tasks = await asyncio.gather(*(interview.send("hi", contextId=c) for c in "aaab'"))
    await interview.cancel(tasks[0]["id"])
    ended = await interview.reads(tasks[0]["id"], "canceled")
    assert (await interview.lists(1, status="TASK_STATE_CANCELED"))[0]["id"] == ended["id"]
    await interview.lists(4, status="TASK_STATE_INPUT_REQUIRED")
    await interview.lists(0, status="TASK_STATE_WORKING")
    await interview.lists(1, statusTimestampAfter=ended["status"]["timestamp"])
    assert {task["contextId"] for task in await interview.lists(3, contextId="a")} == {"a"}
    await interview.lists(1, contextId="'")

    listed, token = [], None
    while token != "":
        page = await interview.rpc("ListTasks", pageSize=2, pageToken=token)
        assert len(page["tasks"]) <= 2 and page["totalSize"] == 5
        listed, token = listed + page["tasks"], page["nextPageToken"]
    assert sorted(task["id"] for task in listed) == sorted(task["id"] for task in tasks)
    for token in ("???", "AAAA"):
        assert "pageToken" in str(await interview.refused("ListTasks", pageToken=token))


async def test_a_stream_tells_the_task_its_progress_its_artifacts_and_its_end(site):
    shop = await site.agent("order")
    async with shop.stream("SendStreamingMessage", message=message(ORDER)) as stream:
        first, *between, last = [event async for event in stream]
    assert (state(first["task"]), state(last["statusUpdate"])) == ("working", "completed")
    assert said(between[0]["statusUpdate"]) == "packing"
    streamed = [event["artifactUpdate"]["artifact"] for event in between[1:]]
    assert streamed == (await shop.rpc("GetTask", id=first["task"]["id"]))["artifacts"]


async def test_a_subscriber_gets_each_chunk_once_and_the_final_event_of_a_cancel(site, agent):
    agent.behaviour = Behaviour(then="run", pace=0.02)
    relay = await site.agent("relay")
    id = (await relay.send("write", wait=False))["id"]

    async def has_output():
        return (await relay.rpc("GetTask", id=id)).get("artifacts")

    await eventually(has_output)
    async with relay.stream("SubscribeToTask", id=id) as stream:
        text = (await anext(stream))["task"]["artifacts"][0]["parts"][0]["text"]
        async for event in stream:
            if update := event.get("artifactUpdate"):
                assert update["append"]
                text += update["artifact"]["parts"][0]["text"]
                await relay.cancel(id)
    assert (state(event["statusUpdate"]), ours(event["statusUpdate"])["clean"]) == (
        "canceled",
        True,
    )
    assert text == "".join(entry.detail for entry in agent.entries("chunk"))
    assert (await relay.refused("SubscribeToTask", id=id)).code == -32004


async def test_a_child_delegations_output_and_questions_are_the_tasks_own(site):
    tree = await site.agent("tree")
    async with tree.stream("SendStreamingMessage", message=message("1", contextId="c")) as stream:
        first, output, last = [event async for event in stream]
    assert said(last["statusUpdate"]) == "First?"
    to = {"taskId": first["task"]["id"], "contextId": "c"}
    for _ in range(2):
        assert said(await tree.send("a", messageId="again", **to)) == "Second?"
    task = await tree.send("b", **to)
    assert (result(task), task["artifacts"][0]) == ("ab", output["artifactUpdate"]["artifact"])
    assert task["artifacts"][0]["parts"] == [{"text": "line\u2028" * 60_000}]
    assert (await tree.refused("GetTask", id=f"{task['id']}/below")).code == -32001
    await tree.lists(1)


async def test_a_message_with_a_uuid_can_be_repeated_without_a_context(site):
    interview = await site.agent("interview")
    first, answer = ({"messageId": str(uuid.uuid4())} for _ in range(2))
    task, again = [await interview.send("hi", **first) for _ in range(2)]
    assert (task["id"], task["contextId"]) == (again["id"], again["contextId"])
    for _ in range(2):
        assert said(await interview.send("no", taskId=task["id"], **answer)) == "Sure? (yes / no)"
    others = [await interview.send("hi", messageId="1") for _ in range(2)]
    others += [task, await interview.send("hello", **first)]
    assert len({each["id"] for each in others}) == 4
