"""Approvals and questions, as elicitations and through the tool `answer`."""

import asyncio
import sys

import pytest
from mcp import types

from countermand.testing import Behaviour
from tests.gateway.mcp.hosts import NEW, OLD, Progress, User, accept, on_task, said, task_reads
from tests.support.fleet import ROOT, eventually

pytestmark = pytest.mark.heavy

HOTEL = ROOT / "tests/agents/mcp/server.py"
DECLINE, DISMISS = types.ElicitResult(action="decline"), types.ElicitResult(action="cancel")


async def test_an_approval_and_an_agents_question_are_put_to_the_user(hosts, era, agent, book):
    agent.behaviour, user = Behaviour(chunks=0, then="ask"), User(accept("yes"), accept("blue"))
    async with hosts.over_http(era, user) as host:
        outcome = (await host.call_tool("approval", {"text": "paint"})).structured_content
    assert [form.message for form in user.forms] == ["Go on?", "Which one?"]
    assert user.forms[0].requested_schema["properties"]["answer"]["enum"] == ["yes", "no"]
    assert outcome["state"] == "completed" and "blue" in outcome["artifacts"][0]["parts"][0]["text"]
    assert book.log == ["+hold"] and len(agent.tasks) == 1


async def test_questions_that_are_open_together_are_each_put_once(hosts, era):
    async def user(context, form):
        asked.append(form.message)
        return accept(form.message.upper())

    asked = []
    async with hosts.over_http(era, user) as host:
        result = await host.call_tool("panel")
    assert result.structured_content["result"] == ["TEA?", "JAM?"] and len(asked) == 2


async def test_to_decline_winds_the_run_down(hosts, era, agent, book):
    async with hosts.over_http(era, User(DECLINE, DECLINE)) as host:
        for name, arguments in [("approval", {"text": "paint"}), ("interview", {})]:
            result = await host.call_tool(name, arguments)
            assert result.is_error and result.structured_content["reason"]["code"] == "declined"
    assert book.log == ["+hold", "-hold"] and not agent.tasks


async def test_a_dismissed_or_empty_form_approves_nothing(hosts, era, agent, book):
    user = User(DISMISS, types.ElicitResult(action="accept"), accept("perhaps"), accept("yes"))
    async with hosts.over_http(era, user) as host:
        pending = await host.call_tool("approval", {"text": "paint"})
        assert "Question 'approval': Go on? (yes / no)" in said(pending)
        run = {"id": pending.structured_content["id"]}
        assert "without its field 'answer'" in said(await host.call_tool("status", run))
        assert "give one of: yes, no" in said(await host.call_tool("status", run))
        assert not agent.tasks
        assert (await host.call_tool("status", run)).structured_content["state"] == "completed"


async def test_a_host_with_no_forms_answers_with_a_tool(hosts, era):
    async with hosts.over_http(era) as host:
        asking = (await host.call_tool("interview")).structured_content
        run = {"id": asking["id"]}
        assert [each["text"] for each in asking["questions"]] == ["Colour?"]
        assert "Sure?" in said(await host.call_tool("answer", run | {"value": "blue"}))
        done = await host.call_tool("answer", run | {"value": False})
        late = await host.call_tool("answer", run | {"value": "no"})
    assert done.structured_content["result"] == ["blue", "no"]
    assert late.is_error and "too late" in said(late)


async def test_a_model_cannot_approve_and_is_told_who_can(hosts, era, agent):
    async with hosts.over_http(era) as host:
        asking = await host.call_tool("approval", {"text": "paint"})
        run = {"id": asking.structured_content["id"]}
        for given in [{"value": "yes"}, {"value": True}, {"value": " OK ", "to": "approval"}]:
            refused = await host.call_tool("answer", run | given)
            assert refused.is_error and not agent.tasks
            assert all(f"countermand answer {run['id']}" in said(r) for r in (asking, refused))
        await (await hosts.run(run["id"])).answer("yes")
        assert (await host.call_tool("status", run)).structured_content["state"] == "completed"


@pytest.mark.parametrize(("tool", "arguments"), [("relay", {"text": "hi"}), ("seats", {})])
async def test_a_model_cannot_answer_an_agents_question_or_form(
    hosts, fleet, agent, tmp_path, tool, arguments
):
    agent.behaviour, log = Behaviour(chunks=0, then="ask"), tmp_path / "log"
    fleet.config["agents"]["hotel"] = {"mcp": [sys.executable, str(HOTEL), str(log)], "spares": 0}
    async with hosts.over_http() as host:
        asking = await host.call_tool(tool, arguments)
        run = {"id": asking.structured_content["id"]}
        for value in ("1", {"seats": 1}):
            refused = await host.call_tool("answer", run | {"value": value})
            assert refused.is_error and not log.exists()
            assert all(f"countermand answer {run['id']}" in said(r) for r in (asking, refused))
        await (await hosts.run(run["id"])).answer("1")
        assert (await host.call_tool("status", run)).structured_content["state"] == "completed"


async def test_a_model_may_pass_on_a_choice_unless_one_of_them_is_a_yes(hosts):
    async with hosts.over_http() as host:
        for choices, is_refused in [(["red", "blue"], False), (["Approve", "Later"], True)]:
            id = (await host.call_tool("choose", {"choices": choices})).structured_content["id"]
            result = await host.call_tool("answer", {"id": id, "value": choices[0]})
            assert result.is_error == is_refused


async def test_a_form_takes_only_what_its_schema_allows(hosts, agent):
    async with hosts.over_http(NEW, User(accept(True), DECLINE)) as host:
        result = await host.call_tool("approval", {"text": "paint"})
    assert result.is_error and "give one of: yes, no" in said(result) and not agent.tasks


async def test_a_models_approval_becomes_a_form_for_the_user(hosts, era, agent):
    user = User(DISMISS, DECLINE)
    async with hosts.over_http(era, user) as host:
        id = (await host.call_tool("approval", {"text": "paint"})).structured_content["id"]
        result = await host.call_tool("answer", {"id": id, "value": "yes"})
    assert result.structured_content["state"] == "canceled"
    assert len(user.forms) == 2 and not agent.tasks


async def test_a_form_is_withdrawn_once_it_is_answered_elsewhere(hosts, book):
    user, progress = User(), Progress()
    async with hosts.over_http(OLD, user) as host:
        calling = asyncio.create_task(host.call_tool("approval", {"text": "hi"}, None, progress))
        await eventually(lambda: user.forms)
        await (await hosts.run(await progress.run_id())).answer("yes")
        assert (await calling).structured_content["state"] == "completed"
        await eventually(lambda: user.withdrawn)


async def test_a_repeated_answer_is_not_taken_for_the_next_question(hosts):
    async with hosts.over_http(NEW, User()) as host:

        async def call(**more):
            return await host.session.call_tool("interview", allow_input_required=True, **more)

        first = await call()
        answers = dict.fromkeys(first.input_requests, accept("yes"))
        for _ in range(2):
            second = await call(input_responses=answers, request_state=first.request_state)
            assert [each.params.message for each in second.input_requests.values()] == ["Sure?"]


async def test_a_repeated_yes_is_not_taken_for_the_same_question_asked_again(hosts, fleet):
    command = [sys.executable, str(ROOT / "tests/gateway/mcp/asks_twice.py")]
    fleet.config["agents"]["hotel"] = {"mcp": command, "version": "2025-11-25", "spares": 0}
    async with hosts.with_tasks(user=User()) as host:
        id = said(await host.call_tool("seats"))

        async def answer(key, action):
            response = {"action": action, "content": {"answer": "accept"}}
            await on_task(host, "update", id, input_responses={key: response})

        [first] = (await task_reads(host, id, "input_required"))["inputRequests"]
        await answer(first, "accept")
        [second] = (await task_reads(host, id, "input_required"))["inputRequests"]
        await answer(first, "accept")
        await answer(second, "decline")
    assert (await (await hosts.run(id)).outcome()).result == "accept decline"
