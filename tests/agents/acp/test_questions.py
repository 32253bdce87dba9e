"""Permission and elicitation requests."""

import json

import pytest

from tests.agents.acp.harness import until


@pytest.mark.parametrize(("policy", "option"), [("allow", "[yes]"), ("deny", "[no]")])
async def test_a_policy_answers_for_one_time_only_and_fills_in_no_form(
    begin, version, policy, option
):
    _, task = begin("ask", "elicit:", speaks=version, permissions=policy)
    await task.end()
    assert task.text == option + '{"action": "decline"}'
    assert task.states == ["working", "completed"]


async def test_a_person_is_asked_one_question_at_a_time(begin, version):
    agent, task = begin("ask-aside:Delete it", "ask:Push it", speaks=version)
    first = await task.question()
    assert "Delete it" in first.detail and first.choices == ["allow", "deny", "always", "yes", "no"]
    await agent.reached("ask")
    await task.answer(first, "deny")
    second = await task.question(2)
    assert "Push it" in second.detail
    await task.answer(second, "always")
    await task.end()
    assert [m["result"]["outcome"]["optionId"] for m in agent.received(None)] == ["no", "always"]
    assert task.states[-2:] == ["working", "completed"]


async def test_a_withdrawn_request_gets_32800_and_its_answer_goes_to_no_other(
    begin, version, tmp_path
):
    agent, task = begin("withdraw:go", "ask:Drop the table", speaks=version)
    withdrawn = await task.question()
    (tmp_path / "go").touch()
    current = await task.question(2)
    await task.answer(withdrawn, "allow")
    await task.answer(current, "deny")
    assert (await task.end()).state == "completed"
    refusal, answer = agent.received(None)
    assert refusal["error"]["code"] == -32800
    assert answer["result"]["outcome"]["optionId"] == "no"
    assert agent.received("session/cancel") == []


async def test_a_request_that_outlives_the_turn_is_answered_cancelled(begin, version):
    agent, task = begin("ask-aside:Too late", speaks=version)
    assert (await task.end()).state == "completed"
    assert agent.received(None)[0]["result"] == {"outcome": {"outcome": "cancelled"}}


@pytest.mark.parametrize(
    ("form", "wrong", "right", "content"),
    [
        ({"n": {"type": "integer"}}, "many", "3", {"n": 3}),
        ({"c": {"type": "string", "enum": ["red"]}}, "blue", "red", {"c": "red"}),
        (
            {"a": {"type": "string"}, "b": {"type": "boolean"}},
            {"a": "x"},
            '{"a": "x", "b": true}',
            {"a": "x", "b": True},
        ),
    ],
)
async def test_a_form_is_asked_again_until_the_answer_fits(begin, form, wrong, right, content):
    _, task = begin(f"elicit:{json.dumps(form)}")
    await task.answer(await task.question(), wrong)
    again = await task.question(2)
    assert "does not fit" in again.detail
    await task.answer(again, right)
    await task.end()
    assert json.loads(task.text) == {"action": "accept", "content": content}


async def test_a_request_for_something_that_we_did_not_offer_is_refused(begin):
    request = {"jsonrpc": "2.0", "id": 9, "method": "fs/read_text_file", "params": {}}
    agent, _ = begin(f"print:{json.dumps(request)}", "hang")
    [response] = await until(lambda: agent.received(None))
    assert (response["id"], response["error"]["code"]) == (9, -32601)
