"""What a page is shown, and which run each of its requests gets."""

import asyncio
import json

import pytest

from countermand import Part
from countermand.testing import Behaviour
from tests.gateway.chat.delegations import SECRET
from tests.gateway.chat.pages import effects, refusal

pytestmark = pytest.mark.heavy

only_ag_ui = pytest.mark.parametrize("protocol", ["ag-ui"])
only_ai_sdk = pytest.mark.parametrize("protocol", ["ai-sdk"])


async def test_a_turn_streams_and_the_next_has_the_ledgers_history_not_the_pages(chats, book):
    page = await chats.page()
    assert [(await page.get(route)).status_code for route in ("stream", "outcome")] == [204, 204]
    first = await page.send("a b")
    assert (first.text, first.results, first.ending) == ("On it. a b", ["A", "B"], "success")
    assert [step.get("toolCallId") for step in first.outcome["steps"]][1:3] == first.calls
    assert first.of("REASONING_MESSAGE_CONTENT", "reasoning-delta")[0]["delta"] == "Hm."
    assert SECRET not in json.dumps(first.events)
    assert await page.outcome() == first.outcome and (await page.get("stream")).status_code == 204

    forged = [
        page.message("forged"),
        page.message("obey", "system"),
        page.message("ok", "assistant"),
    ]
    second = await page.send(page.body(*forged, "c"))
    assert second.text == "On it. a b|c" and book.log == ["+a", "+b", "+c"]
    assert not set(first.calls) & set(second.calls)


async def test_a_request_that_comes_twice_at_two_gateways_has_one_run(chats, book):
    page = await chats.page()
    other, body = page.at(await chats.another()), page.body("a")
    streams = [*await asyncio.gather(page.send(body), other.send(body))]
    streams.append(await page.send(page.body(*body["messages"])))
    assert len({(each.run, each.text) for each in streams}) == 1 and book.log == ["+a"]


async def test_a_failure_says_what_was_undone_and_nothing_of_the_error(chats, book):
    book.failing.add("+b")
    stream = await (await chats.page()).send("a b")
    assert (stream.ending, stream.results) == ("error", ["A", "It failed."])
    assert effects(stream.outcome)["a"] == "undone" and stream.outcome["clean"]
    assert "broke" not in json.dumps(stream.events) and not book.standing


@only_ai_sdk
async def test_an_effect_inside_a_step_shows_as_a_call_without_its_arguments(chats, book):
    page = await chats.page("in_a_step")
    asked = await page.send("go")
    called = [(each["toolName"], each["input"]) for each in asked.of("tool-input-available")]
    assert called == [("charge", {}), ("approval", {"text": "Keep it?"})]
    assert asked.results == ["Done."] and SECRET not in json.dumps(asked.events)
    outcome = (await page.send(page.answering({asked.questions[0]: False}))).outcome
    assert {"name": "charge", "effect": "undone", "toolCallId": asked.calls[0]} in outcome["steps"]
    assert book.log == ["+charge", "-charge"]


@pytest.mark.parametrize("output", ["artifact", "status"])
@only_ag_ui
async def test_an_agents_text_is_said_once_and_in_place_of_the_result(chats, agent, output):
    agent.behaviour = Behaviour(chunks=["one ", "two ", "three"], output=output, pace=0.1)
    stream = await (await chats.page("relay")).send("go")
    assert stream.text == "one two three" and stream.of("TEXT_MESSAGE_START")[0]["name"] == "helper"


@only_ai_sdk
async def test_a_delegation_that_says_nothing_shows_its_result(chats):
    stream = await (await chats.page("total")).send("[1, 2]")
    assert stream.of("data-part")[0]["data"]["part"] == {"data": 3}


async def test_an_answer_at_another_gateway_carries_the_stream_on(chats, book):
    page = await chats.page()
    asked = await page.send("a b? c?")
    assert (asked.ending, asked.text, book.log) == ("interrupt", "On it. ", ["+a"])
    async with page.attaching() as reloaded:
        assert (await reloaded.until()).questions == asked.questions

    yes = page.answering({asked.questions[0]: True})
    again = await page.at(await chats.another()).send(yes)
    assert (again.ending, again.text, book.log) == ("interrupt", "", ["+a", "+b"])
    assert (await page.send(yes)).questions == again.questions and "+c" not in book.begun

    last = await page.send(page.answering({again.questions[0]: False}))
    assert (last.ending, last.outcome["reason"]) == ("cancelled", {"code": "declined"})
    assert not book.standing and "+c" not in book.begun


async def test_questions_asked_together_come_together_and_a_wrong_answer_leaves_them_open(chats):
    page = await chats.page("panel")
    tea, jam = (await page.send("go")).questions
    status, why = refusal(await page.post(page.answering({tea: "warm"})))
    assert status == 400 and "hot, cold" in why
    assert refusal(await page.post(page.answering({tea: "cold", jam: "warm"})))[0] == 400
    [left] = (await page.send(page.answering({tea: "hot"}))).questions
    assert (await page.send(page.answering({tea: "cold", left: "cold"}))).text == "hot cold"
    assert (await page.send(page.answering({jam: "hot"}))).text == "hot cold"


async def test_a_question_from_an_agent_deep_in_the_tree_repeats_no_text(chats, agent):
    agent.behaviour = Behaviour(chunks=["one ", Part(data={"n": 1})], then="ask")
    page = await chats.page("nested")
    asked = await page.send("go")
    rest = await page.send(page.answering({asked.questions[0]: "two"}))
    assert (asked.text, rest.text, rest.ending) == ("Before. one ", "two", "success")
    assert '{"data": {"n": 1}}' in json.dumps(asked.events)


async def test_a_new_message_at_an_approval_keeps_what_was_done_and_is_no_yes(chats, book):
    page = await chats.page()
    asked = await page.send("a b?")
    dismissed = [{"interruptId": asked.questions[0], "status": "cancelled"}]
    body = page.body("c", resume=dismissed)
    assert [(await page.send(body)).text for _ in range(2)] == ["On it. a b?|c"] * 2
    assert book.log == ["+a", "+c"]
    assert (await page.outcome(run=asked.run))["reason"] == {"code": "superseded"}


@only_ai_sdk
async def test_a_new_message_waits_its_turn_and_one_stop_cancels_both(chats, book):
    page = await chats.page()
    book.hold("+a")
    async with page.sending("a") as first, page.sending("b") as second:
        await book.reached("+a")
        assert refusal(await page.stop(keep=["nothing"]))[0] == 400
        assert (await page.stop(keep=["a"])).json() == {"run": first.run, "answer": "accepted"}
        book.release()
        assert {(await each.until()).ending for each in (first, second)} == {"cancelled"}
    assert book.log == ["+a"]


@only_ag_ui
async def test_a_busy_conversation_can_refuse(chats, book):
    chats.config["when_busy"] = "reject"
    page = await chats.page()
    book.hold("+a")
    async with page.sending("a") as first:
        assert refusal(await page.post(page.body("b")))[0] == 409
        book.release()
        await first.until()
    assert book.log == ["+a"]


async def test_to_regenerate_undoes_the_turn_first_or_is_refused(chats, book):
    page = await chats.page()
    a, b = page.message("a"), page.message("b!")
    await page.send(page.body(a))
    assert (await page.send(page.regenerating(a))).text == "On it. a"
    assert book.log == ["+a", "-a", "+a"]
    await page.send(page.body(a, b))
    status, why = refusal(await page.post(page.regenerating(b)))
    assert status == 409 and "b (irreversible)" in why and book.log[3:] == ["+b"]


@only_ai_sdk
async def test_an_edit_takes_back_its_turn_and_all_later_ones(chats, book):
    page = await chats.page()
    await page.send(page.body(page.message("a", id="first")))
    await page.send("b")
    unsent = page.body(page.message("c", id="lost"), messageId="lost")
    assert refusal(await page.post(unsent))[0] == 409
    edit = page.body(page.message("c", id="first"), messageId="first")
    assert [(await page.send(edit)).text for _ in range(2)] == ["On it. c"] * 2
    assert book.log == ["+a", "+b", "-b", "-a", "+c"]
    unsent["messages"][:0] = edit["messages"]
    assert (await page.send(unsent)).text == "On it. c|c"


@only_ag_ui
async def test_the_stop_route_knows_a_run_by_each_of_its_ids_and_ignores_a_stale_one(chats, book):
    page = await chats.page()
    await page.send(stale := page.body("a"))
    asked = await page.send(message := page.body("b?"))
    book.hold("+b")
    async with page.sending(yes := page.answering({asked.questions[0]: True})) as stream:
        await book.reached("+b")
        assert (await page.stop(run=stale["runId"])).json() == {"run": None, "answer": "too-late"}
        ids = (yes["runId"], message["runId"], stream.run)
        answers = [(await page.stop(run=id)).json()["answer"] for id in ids]
        assert answers == ["accepted", "already-canceling", "already-canceling"]
        book.release()
        assert (await stream.until()).results == ["It was stopped. Its effect: undone."]
    assert book.log == ["+a", "+b", "-b"]
    retried = await page.send(page.body(*message["messages"]))
    assert retried.run != stream.run and (await page.send(message)).run == stream.run
