"""Countermand as an agent: what an editor sees of a run, and the rules of cancellation."""

import json

import pytest

from countermand.testing import SimulatedACPAgent
from tests.agents.acp.editor import FORM, PERMISSION
from tests.agents.acp.plays import approval, coding, errand, interview, total

pytestmark = pytest.mark.heavy


def facts(ending):
    return ending["_meta"]["countermand"]


async def at_work(editor, **more):
    id = editor.prompt("wait", **more)
    await editor.until(lambda: "chunk 3" in editor.text)
    return id


async def test_a_prompt_runs_a_delegation_and_shows_its_work(connect, version, book):
    editor = await connect(errand, version)
    editor.cancel()  # It is not kept for a later prompt.
    id = editor.prompt("quick")
    assert (await editor.ending())["stopReason"] == "end_turn"
    assert {title: call["status"] for title, call in editor.tools.items()} == {
        "book": "completed",
        "helper": "completed",
    }
    assert editor.text.count("chunk 1\nchunk 2\nchunk 3\n") == 1
    assert editor.text.endswith("got 24") and book.log == ["+book"]
    if version == 2:
        [echo], [response] = editor.updates("user_message"), editor.responses(id)
        assert echo["messageId"] == response["result"]["messageId"]
        assert editor.states == ["running", "idle"]


async def test_cancelled_comes_after_the_wind_down_and_the_final_updates(
    connect, version, book, agent
):
    editor = await connect(errand, version)
    id = await at_work(editor)
    book.hold("-book")
    editor.cancel()
    editor.cancel()
    await book.reached("-book")
    await editor.until(lambda: editor.tools["book"]["rawOutput"]["effect"] == "undoing")
    assert editor.endings == [] and not agent.working
    book.release()
    ending = await editor.ending()
    assert (ending["stopReason"], facts(ending)["clean"]) == ("cancelled", True)
    assert facts(ending)["reason"] == {"code": "client-requested", "by": "editor", "note": None}
    assert editor.tools["book"]["rawOutput"]["effect"] == "undone"
    assert editor.tools["helper"]["status"] == ("failed", "cancelled")[version - 1]
    await editor.caught_up()
    assert "stopReason" in json.dumps(editor.heard[-2])
    assert len(editor.endings) == len(editor.responses(id)) == 1


async def test_cancelling_the_request_winds_down_and_gets_one_response(connect, book, agent):
    editor = await connect(errand, 1)
    id, held = await at_work(editor), editor.prompt("next")
    await editor.caught_up()
    editor.withdraw(held)
    assert (await editor.response(held))["error"]["code"] == -32800
    book.hold("-book")
    editor.withdraw(id)
    await book.reached("-book")
    editor.withdraw(id)
    await editor.caught_up()
    assert editor.responses(id) == []
    book.release()
    assert (await editor.response(id))["result"]["stopReason"] == "cancelled"
    editor.withdraw(id)
    await editor.caught_up()
    assert len(editor.responses(id)) == 1
    assert book.log == ["+book", "-book"] and not agent.working


async def test_32800_is_only_for_a_prompt_that_was_not_inserted(connect, book, agent):
    editor = await connect(errand, 2)
    inserted = await at_work(editor)
    held, cancelled = editor.prompt("second"), editor.prompt("third")
    await editor.caught_up()
    editor.withdraw(inserted)
    editor.withdraw(held)
    assert (await editor.response(held))["error"]["code"] == -32800
    assert editor.responses(cancelled) == [] and len(agent.working) == 1
    editor.cancel()
    assert (await editor.response(cancelled))["error"]["code"] == -32800
    assert (await editor.ending())["stopReason"] == "cancelled"
    assert ["messageId" in each["result"] for each in editor.responses(inserted)] == [True]
    assert len(editor.updates("user_message")) == len(agent.tasks) == 1
    editor.prompt("quick")
    assert (await editor.ending(2))["stopReason"] == "end_turn"


async def test_a_cancel_right_behind_the_prompt_is_not_lost(connect, version, book, agent):
    editor = await connect(errand, version)
    id = editor.prompt("wait")
    editor.cancel(_meta={"session_id": "another", "sessionId": "another"})
    response = await editor.response(id)
    if "error" in response:
        assert (version, response["error"]["code"], editor.states) == (2, -32800, [])
    else:
        assert (await editor.ending())["stopReason"] == "cancelled"
    assert book.log in ([], ["+book", "-book"]) and not agent.working


async def test_a_cancel_when_idle_is_silent(connect, version):
    editor = await connect(errand, version, worker=False)
    before = len(editor.heard)
    editor.cancel()
    editor.cancel(sessionId="unknown")
    editor.withdraw(12345)
    await editor.caught_up()
    assert len(editor.heard) == before + 1


@pytest.mark.parametrize(
    ("version", "limit", "code"),
    [(1, {"budget": "0.15"}, "budget"), (2, {"deadline": 0.5}, "deadline")],
)
async def test_an_internal_cancel_looks_like_any_other(connect, version, limit, code, book, agent):
    editor = await connect(errand, version, **limit)
    id = editor.prompt("wait")
    ending = await editor.ending()
    assert ending["stopReason"] == "cancelled" and not agent.working
    assert facts(ending)["reason"]["code"] == f"{code}-exceeded" and code in editor.text
    assert ["result" in each for each in editor.responses(id)] == [True]


async def test_a_cancel_whose_undo_fails_is_cancelled_and_not_clean(connect, version, book):
    editor = await connect(errand, version)
    await at_work(editor)
    book.failing.add("-book")
    editor.cancel()
    ending = await editor.ending()
    assert (ending["stopReason"], facts(ending)["clean"]) == ("cancelled", False)
    assert f"Not clean: `countermand show {facts(ending)['id']}`" in editor.text
    assert editor.tools["book"]["status"] == "failed"


async def test_a_failure_is_an_error(connect, version, book):
    editor = await connect(errand, version)
    book.failing.add("+book")
    ending = await editor.response(editor.prompt("quick"))
    if version == 2:
        assert "result" in ending
        ending = await editor.ending()
    assert "+book broke" in ending["error"]["message"]


async def test_closing_a_session_answers_after_its_work_has_ended(connect, version, book, agent):
    editor = await connect(errand, version)
    await at_work(editor)
    assert (await editor.call("session/close", sessionId=editor.session))["result"] == {}
    assert book.log == ["+book", "-book"] and not agent.working
    assert (await editor.ending())["stopReason"] == "cancelled"
    assert version == 1 or editor.heard[-1]["result"] == {}
    assert (await editor.response(editor.prompt("quick")))["error"]["code"] == -32002


async def test_an_editor_that_leaves_cancels_its_run(connect, fleet, book, agent):
    editor = await connect(errand, 2)
    response = await editor.response(await at_work(editor))
    editor.writer.write_eof()
    outcome = await (await fleet.client()).run(response["result"]["messageId"]).outcome()
    assert (outcome.state, outcome.reason.note) == ("canceled", "the editor left")
    assert book.log == ["+book", "-book"] and not agent.working


async def test_a_repeated_key_starts_nothing_and_a_session_can_be_resumed(connect, book, agent):
    editor = await connect(errand, 2)
    first = await at_work(editor, idempotencyKey="k")
    again = await editor.response(editor.prompt("wait", idempotencyKey="k"))
    assert again["result"] == (await editor.response(first))["result"]
    listed = await editor.call("session/list")
    assert listed["result"]["sessions"] == [{"sessionId": editor.session, "cwd": "/"}]
    await editor.call("session/resume", sessionId=editor.session, cwd="/")
    assert editor.states == ["running", "running"]
    agent.release()
    await editor.ending()
    assert book.log == ["+book"]


@pytest.mark.parametrize(
    ("version", "option", "reason", "log"),
    [(1, "no", "cancelled", "-book"), (2, "yes", "end_turn", "+pay")],
)
async def test_an_approval_is_a_permission_request(connect, version, option, reason, log, book):
    editor = await connect(approval, version)
    editor.prompt("go")
    request = await editor.asked(PERMISSION)
    kinds = {each["optionId"]: each["kind"] for each in request["params"]["options"]}
    assert kinds == {"yes": "allow_once", "no": "reject_once"}
    editor.choose(request, option)
    assert (await editor.ending())["stopReason"] == reason
    assert book.log == ["+book", log]
    assert version == 1 or editor.states == ["running", "requires_action", "running", "idle"]


async def test_an_answer_after_a_cancel_resumes_nothing(connect, version, book):
    editor = await connect(approval, version)
    editor.prompt("go")
    request = await editor.asked(PERMISSION)
    editor.cancel()
    editor.choose(request, "yes")
    assert (await editor.ending())["stopReason"] == "cancelled"
    assert book.log == ["+book", "-book"]


@pytest.mark.parametrize(
    ("version", "response"),
    [
        (1, {"error": {"code": -32800, "message": "Request cancelled"}}),
        (2, {"result": {"outcome": {"outcome": "cancelled"}}}),
    ],
)
async def test_cancelling_one_request_does_not_cancel_the_turn(
    connect, version, response, book, fleet
):
    editor = await connect(approval, version)
    editor.prompt("go")
    editor.send(id=(await editor.asked(PERMISSION))["id"], **response)
    await editor.until(lambda: "countermand answer" in editor.text)
    assert version == 1 or editor.states[-1] == "requires_action"
    run = editor.text.partition("countermand answer ")[2].split()[0]
    await (await fleet.client()).run(run).answer("yes")
    assert (await editor.ending())["stopReason"] == "end_turn"
    assert book.log == ["+book", "+pay"]


async def test_a_request_is_withdrawn_when_the_run_is_cancelled_elsewhere(connect, book, fleet):
    editor = await connect(approval, 2)
    run = (await editor.response(editor.prompt("go")))["result"]["messageId"]
    request = await editor.asked(PERMISSION)
    await (await fleet.client()).run(run).cancel()
    assert (await editor.ending())["stopReason"] == "cancelled"
    assert [m["params"] for m in editor.sent("$/cancel_request")] == [{"requestId": request["id"]}]


async def test_a_cancel_after_the_commit_is_not_reported_as_one(connect, book):
    editor = await connect(approval, 2)
    editor.prompt("committed")
    await editor.asked(PERMISSION)
    editor.cancel()
    editor.choose(await editor.asked(PERMISSION, 2), "yes")
    assert (await editor.ending())["stopReason"] == "end_turn"
    assert "too late" in editor.text and book.log == ["+book", "+pay"]


async def test_a_question_is_a_form_and_blocks_only_when_nothing_else_works(connect, agent):
    editor = await connect(interview, 2)
    editor.prompt("anything")
    request = await editor.asked(FORM)
    await editor.until(lambda: "chunk 3" in editor.text)
    assert editor.states[-1] == "running"
    agent.release()
    await editor.until(lambda: editor.states[-1] == "requires_action")
    editor.send(id=request["id"], result={"action": "accept", "content": {"answer": "Ada"}})
    await editor.ending()
    assert editor.text.endswith("hello Ada") and editor.states[-2:] == ["running", "idle"]


async def test_an_editor_without_forms_is_told_how_to_answer(connect):
    editor = await connect(interview, 1, forms=False)
    editor.prompt("anything")
    await editor.until(lambda: "--to desk/question" in editor.text)
    assert "Your name?" in editor.text and editor.sent(FORM) == []


async def test_a_coders_permission_and_rewritten_text_reach_the_editor(
    connect, version, fleet, tmp_path
):
    final = [{"type": "text", "text": "final"}]
    rewrite = {"sessionUpdate": "agent_message", "messageId": "reply", "content": final}
    steps = ["say:draft", "ask:Edit the code", f"update:{json.dumps(rewrite)}"]
    coder = SimulatedACPAgent(tmp_path / "coder.log", *steps)
    fleet.config["agents"]["coder"] = {"acp": coder.command}
    editor = await connect(coding, version)
    editor.prompt(json.dumps({"folder": str(tmp_path)}))
    request = await editor.asked(PERMISSION)
    assert [each["optionId"] for each in request["params"]["options"]] == ["allow", "deny"]
    assert "Edit the code" in json.dumps(request) and editor.text == "**coder**\n\ndraft"
    editor.choose(request, "deny")
    await editor.ending()
    assert coder.received(None)[0]["result"]["outcome"]["optionId"] == "no"
    if version == 1:
        assert editor.text.endswith("\n\n**coder**\n\nfinal")
    else:
        assert editor.updates("agent_message")[-1]["content"][1:] == final


async def test_a_large_artifact_arrives_whole(connect, book):
    editor = await connect(total, 1)
    editor.prompt(json.dumps({"terms": (terms := [10**15] * 30_000)}))
    await editor.ending()
    assert json.loads(editor.text.split("```")[1].removeprefix("json")) == terms


async def test_bad_requests_are_refused_in_one_line_and_start_nothing(connect, book):
    editor = await connect(total, 2)
    editor.writer.write(b"not json\n")
    picture = [{"type": "image", "data": "", "mimeType": "image/png"}]
    refusals = {
        "write the prompt as the JSON": editor.prompt("add these"),
        "terms.0": editor.prompt('{"terms": ["one"]}'),
        "idempotencyKey": editor.prompt('{"terms": []}', idempotencyKey=""),
        "send text": editor.request("session/prompt", sessionId=editor.session, prompt=picture),
        "session/new": editor.request("session/prompt", sessionId="other", prompt=picture),
        "only once": editor.request("initialize", protocolVersion=2),
    }
    for expected, id in refusals.items():
        message = (await editor.response(id))["error"]["message"]
        assert expected in message and "\n" not in message
    assert editor.responses(None)[0]["error"]["code"] == -32700 and editor.states == []
    editor.prompt('{"terms": [1, 2]}')
    await editor.ending()
    assert '"total": 3' in editor.text and book.log == ["+add"]
    assert "adding\n" in [each["content"]["text"] for each in editor.updates("agent_thought_chunk")]


async def test_a_cancel_with_no_worker_is_kept_for_one(connect, fleet, book):
    editor = await connect(errand, 2, worker=False)
    editor.prompt("wait")
    [thought] = await editor.until(lambda: editor.updates("agent_thought_chunk"))
    assert "countermand worker" in thought["content"]["text"]
    editor.cancel()
    await editor.caught_up()
    assert editor.endings == []
    await fleet.serve(errand)
    assert (await editor.ending())["stopReason"] == "cancelled"
    assert book.log in ([], ["+book", "-book"])
