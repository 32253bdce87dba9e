"""The tasks extension."""

import pytest
from mcp import MCPError

from countermand.testing import Behaviour
from tests.gateway.mcp.hosts import User, on_task, said, task_reads
from tests.support.fleet import eventually, shown


async def test_a_task_asks_and_then_holds_the_outcome(hosts):
    async with hosts.with_tasks(user=User()) as host:
        id = said(await host.call_tool("interview"))
        for question, answer in [("Colour?", "blue"), ("Sure?", "no")]:
            task = await task_reads(host, id, "input_required")
            [(key, request)] = task["inputRequests"].items()
            assert request["params"]["message"] == question
            response = {"action": "accept", "content": {"answer": answer}}
            await on_task(host, "update", id, input_responses={key: response})
        outcome = (await task_reads(host, id, "completed"))["result"]["structuredContent"]
    assert outcome == (await (await hosts.run(id)).outcome()).model_dump(mode="json")
    assert outcome["result"] == ["blue", "no"]


async def test_a_host_with_no_forms_is_sent_none_and_reads_the_question(hosts):
    async with hosts.with_tasks() as host:
        id = said(await host.call_tool("interview"))
        await shown(await hosts.run(id), lambda outcome: outcome.questions)
        task = await on_task(host, "get", id)
    assert "Colour?" in task["statusMessage"] and "inputRequests" not in task


async def test_a_task_reads_cancelled_only_once_it_has_settled_clean(hosts, agent, book):
    agent.behaviour = Behaviour(then="wait")
    book.hold("-hold")
    async with hosts.with_tasks() as host:
        id = said(await host.call_tool("booking", {"text": "hi"}))
        await eventually(lambda: agent.tasks)
        await on_task(host, "cancel", id)
        await book.reached("-hold")
        task = await on_task(host, "get", id)
        assert task["status"] == "working" and "canceling" in task["statusMessage"]
        book.release()
        await task_reads(host, id, "cancelled")
        assert not book.standing

        book.failing.add("-hold")
        id = said(await host.call_tool("booking", {"text": "hi"}))
        await eventually(lambda: len(agent.tasks) == 2)
        await on_task(host, "cancel", id)
        result = (await task_reads(host, id, "completed"))["result"]
    assert result["isError"] and "Left: hold is undo-failed" in result["content"][0]["text"]


async def test_an_unknown_task_and_an_undeclared_extension_are_refused(hosts):
    await hosts.open(worker=False)
    for connect, code in [(hosts.with_tasks, -32602), (hosts.over_http, -32021)]:
        async with connect() as host:
            with pytest.raises(MCPError) as error:
                await on_task(host, "get", "nobody")
        assert error.value.code == code
