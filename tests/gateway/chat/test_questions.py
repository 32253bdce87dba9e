"""Questions beside other work: other calls, other answers, and messages that wait."""

import pytest

from countermand import Run
from countermand.addons.conversations import rules
from tests.gateway.chat.pages import refusal

only_ag_ui = pytest.mark.parametrize("protocol", ["ag-ui"])
only_ai_sdk = pytest.mark.parametrize("protocol", ["ai-sdk"])


@only_ai_sdk
@pytest.mark.heavy
async def test_a_reload_gets_the_run_in_turn_whose_question_gives_way_to_a_message(chats, book):
    page = await chats.page()
    book.hold("+a")
    async with page.sending("a b?") as first:
        await book.reached("+a")
        async with page.sending("c") as second:
            pass
        async with page.attaching() as reloaded:
            assert reloaded.run == first.run
            book.release()
            assert (await page.outcome(run=second.run, wait=20))["result"] == "a b?|c"
    assert book.log == ["+a", "+c"]


@only_ag_ui
@pytest.mark.heavy
async def test_an_answer_with_a_message_shows_its_result_and_then_the_new_turn(chats, book):
    page = await chats.page()
    [question] = (await page.send("a? b?")).questions
    misspelt = page.answering({question: {"approved": True, "editArgs": {}}})
    assert "editArgs" in refusal(await page.post(misspelt))[1]
    stream = await page.send(page.answering({question: True}) | {"messages": [page.message("c")]})
    assert stream.results == ["A", "It was stopped. Its effect: none.", "C"]
    assert stream.outcome["result"] == "a? b?|c" and book.log == ["+a", "+c"]


@only_ag_ui
@pytest.mark.parametrize("when_busy", ["reject", pytest.param("queue", marks=pytest.mark.heavy)])
async def test_a_message_that_is_refused_takes_no_answer_with_it(
    chats, book, monkeypatch, when_busy
):
    chats.config["when_busy"] = when_busy
    page = await chats.page()
    [question] = (await page.send("a?")).questions
    monkeypatch.setattr(rules, "WAITING", 0)
    book.hold("+a")
    both = page.answering({question: True}) | {"messages": [page.message("b")]}
    status, why = refusal(await page.post(both))
    assert status == 409 and why.startswith("neither the answers nor the message was taken")
    assert (await page.send(page.answering({question: False}))).ending == "cancelled"
    assert not book.begun


@only_ag_ui
@pytest.mark.heavy
async def test_a_refusal_says_so_if_the_last_place_went_as_the_answer_was_given(
    chats, book, monkeypatch
):
    async def as_the_queue_fills(*arguments, **options):
        monkeypatch.setattr(rules, "WAITING", 0)
        name = await answer(*arguments, **options)
        await book.reached("+a")
        return name

    page, answer = await chats.page(), Run.answer
    [question] = (await page.send("a?")).questions
    monkeypatch.setattr(Run, "answer", as_the_queue_fills)
    book.hold("+a")
    both = page.answering({question: True}) | {"messages": [page.message("b")]}
    status, why = refusal(await page.post(both))
    assert status == 409 and why.startswith("the answers were given, but the message was not")
    book.release()
    assert (await page.outcome())["result"] == "a?" and book.log == ["+a"]


@only_ai_sdk
async def test_an_approval_beside_a_call_at_work_is_in_its_own_calls_part(chats, book):
    book.hold("+a")
    asked = await (await chats.page("beside")).send("go")
    assert [each["toolName"] for each in asked.of("tool-input-available")] == ["slow", "credit"]
    assert [each["toolCallId"] for each in asked.of("tool-approval-request")] == asked.calls[1:]
    kinds = [each["type"] for each in asked.of("start-step", "tool-input-available")]
    assert kinds[-2:] == ["start-step", "tool-input-available"]  # Or the page would not send it.
    book.release()


@only_ai_sdk
@pytest.mark.heavy
async def test_a_call_inside_a_step_goes_on_in_the_part_of_its_approval(chats, book):
    page = await chats.page("credits")
    asked = await page.send("go")
    call_of = {e["input"]["dollars"]: e["toolCallId"] for e in asked.of("tool-input-available")}
    id_of = {e["toolCallId"]: e["approvalId"] for e in asked.of("tool-approval-request")}
    body = page.answering({id_of[call_of[1]]: False, id_of[call_of[2]]: True})
    for part, dollars in zip(body["messages"][0]["parts"], (1, 2), strict=True):
        part["toolCallId"] = call_of[dollars]
    rest = await page.send(body)
    assert not rest.calls and rest.results == ["Done."] and book.log == ["+2"]
    ends = rest.of("tool-output-denied") + rest.of("tool-output-available")
    assert [each["toolCallId"] for each in ends] == [call_of[1], call_of[2]]


@only_ag_ui
async def test_null_answers_a_question_whose_type_takes_it(chats):
    page = await chats.page("form")
    [question] = (await page.send("go")).questions
    assert (await page.send(page.answering({question: None}))).text == "None"
