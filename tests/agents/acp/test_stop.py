"""The stop ladder, and what the protocol asks of a client that cancels."""

import asyncio
import time

import psutil
import pytest

from countermand.testing import SimulatedACPAgent
from tests.agents.acp.harness import Task, adapter, collect, new_call, stop_call, until

CANCELLED = {"outcome": {"outcome": "cancelled"}}


def heard(agent):
    """What reached the agent after its prompt, in order."""
    names = [
        event.get("message", {}).get("method", "response")
        if event["event"] == "received"
        else event["event"]
        for event in agent.events()
        if event["event"] in ("received", "eof", "sigterm")
    ]
    return names[names.index("session/prompt") + 1 :]


async def test_a_confirmed_cancel_carries_the_reason_and_keeps_the_output(begin, version):
    agent, task = begin("say:half", "daemon:out.txt", "hang", speaks=version)
    await agent.reached("hang")
    await until(lambda: task.text)
    end = await task.stop()
    assert agent.alive() == []
    assert (end.state, end.killed, end.detail) == ("canceled", False, None)
    assert [chunk.parts[0].text for chunk in end.chunks] == ["half"]
    assert (await task.end()).state == "canceled"
    assert agent.received("session/cancel")[0]["params"]["_meta"] == {
        "countermand": {"reason": {"code": "client-requested", "by": "tester", "note": "enough"}}
    }
    assert heard(agent)[:3] == ["session/cancel", "session/close", "eof"]


@pytest.mark.parametrize(
    ("manner", "state", "killed"),
    [
        ("finish", "completed", False),
        ("twice", "canceled", False),
        ("error", "failed", False),
        ("exit", "canceled", True),
    ],
)
async def test_each_answer_to_a_cancel_ends_the_task_once(begin, version, manner, state, killed):
    agent, task = begin("--on-cancel", manner, "ask", speaks=version)
    await task.question()
    end = await task.stop()
    assert (end.state, end.killed) == (state, killed)
    await task.end()
    assert task.states == ["working", "input-required", "working", state]
    if manner != "exit":
        assert [response["result"] for response in agent.received(None)] == [CANCELLED]


@pytest.mark.parametrize(
    ("speaks", "manner"), [(1, "on-request"), (1, "on-close"), (2, "on-close")]
)
async def test_a_later_rung_can_still_confirm(begin, speaks, manner):
    agent, task = begin("--on-cancel", manner, "hang", speaks=speaks, cancel_timeout=0.05)
    await agent.reached("hang")
    end = await task.stop()
    assert (end.state, end.killed, end.detail) == ("canceled", False, None)


async def test_an_agent_that_ignores_everything_is_killed_with_its_tree(begin):
    arguments = ["--on-cancel", "ignore", "--stubborn", "--finish-when-killed"]
    agent, task = begin(*arguments, "daemon:out.txt", "hang", speaks=1, cancel_timeout=0)
    await agent.reached("hang")
    end = await task.stop()
    assert agent.alive() == []
    assert heard(agent) == ["session/cancel", "$/cancel_request", "session/close", "sigterm"]
    # The normal finish that SIGTERM drew from it is no success.
    assert agent.events("sent")[-1]["message"]["result"] == {"stopReason": "end_turn"}
    assert (end.state, end.killed) == ("canceled", True)


async def test_a_short_grace_shortens_every_wait(begin):
    agent, task = begin("--on-cancel", "ignore", "--stubborn", "hang", cancel_timeout="1h")
    await agent.reached("hang")
    assert (await task.stop(grace=1)).killed
    assert agent.alive() == []


async def test_an_agent_that_does_not_read_cannot_hold_up_its_stop(begin):
    agent, task = begin("hang")
    await agent.reached("hang")
    psutil.Process(agent.alive()[0]).suspend()
    call = stop_call(task.call, stop_by=time.time() + 1)
    call.reason = call.reason.model_copy(update={"note": "x" * 1_000_000})
    assert (await collect(task.agent.stop(call)))[-1].killed


async def test_a_prompt_not_yet_inserted_is_cancelled_as_a_request(begin):
    agent, task = begin("--hold-prompt", speaks=2)
    [prompt] = await until(lambda: agent.received("session/prompt"))
    end = await task.stop()
    assert (end.state, end.killed, end.detail) == ("canceled", False, None)
    assert [m["params"] for m in agent.received("$/cancel_request")] == [
        {"requestId": prompt["id"]}
    ]
    assert agent.events("step") == []


async def test_a_prompt_inserted_after_the_cancel_is_cancelled_again(begin):
    agent, task = begin("--insert-late", "hang", speaks=2)
    await until(lambda: agent.received("session/prompt"))
    assert not (await task.stop()).killed
    assert len(agent.received("session/cancel")) == 2


async def test_a_stop_during_the_handshake_sends_no_prompt(begin):
    agent, task = begin("--mute")
    await until(lambda: agent.received("initialize"))
    end = await task.stop()
    assert end.state == "canceled" and "before the prompt" in end.detail
    assert agent.alive() == [] and agent.received("session/prompt") == []


async def test_repeated_stops_send_one_cancel(begin):
    agent, task = begin("say:half", "hang")
    await until(lambda: task.text)  # Until we know that it has the prompt, a cancel is repeated.
    ends = [*await asyncio.gather(task.stop(), task.stop()), await task.stop()]
    assert [(end.state, end.killed) for end in ends] == [("canceled", False)] * 3
    assert len(agent.received("session/cancel")) == 1


async def test_a_stop_that_crosses_the_finish_tells_of_the_finish(begin):
    agent, task = begin()
    await task.end()
    end = await task.stop()
    assert (end.state, end.killed, end.chunks[0].parts[0].text) == ("completed", False, "hello")
    assert agent.received("session/cancel") == []


async def test_a_cancel_answers_every_pending_request_without_being_asked(begin, version):
    steps = ["ask-aside:one", "ask-aside:two", "elicit:"]
    agent, task = begin("--on-cancel", "patient", *steps, speaks=version)
    await task.question()
    await agent.reached("elicit")
    end = await task.stop()
    assert (end.state, end.killed) == ("canceled", False)
    assert [m["result"] for m in agent.received(None)] == [
        CANCELLED,
        CANCELLED,
        {"action": "cancel"},
    ]
    assert heard(agent)[:2] == ["session/cancel", "response"]


async def test_nothing_is_allowed_after_a_cancel(begin, tmp_path):
    agent, task = begin("--on-cancel", "ignore", "wait:go", "ask", permissions="allow")
    await agent.reached("wait")
    stopping = asyncio.create_task(task.stop())
    await until(lambda: agent.received("session/cancel"))
    (tmp_path / "go").touch()
    await stopping
    assert [response["result"] for response in agent.received(None)] == [CANCELLED]


async def test_an_answer_after_a_cancel_resumes_nothing(begin, tmp_path):
    agent, task = begin("--on-cancel", "ignore", "ask", "wait:go")
    question = await task.question()
    stopping = asyncio.create_task(task.stop())
    await agent.reached("wait")
    await task.answer(question, "allow")
    (tmp_path / "go").touch()
    await stopping
    assert [response["result"] for response in agent.received(None)] == [CANCELLED]


async def test_a_worker_that_lets_go_cancels_pending_requests_with_32800_and_kills(begin):
    agent, task = begin("--on-cancel", "ignore", "--stubborn", "daemon:out.txt", "ask", "hang")
    await task.question()
    task.following.cancel()
    await asyncio.wait([task.following])
    await until(lambda: not agent.alive())
    assert [response["error"]["code"] for response in agent.received(None)] == [-32800]
    [end] = await collect(task.agent.watch(task.call))
    assert (end.state, end.killed) == ("failed", True)


async def test_the_prompt_and_the_cancel_carry_their_traces(tmp_path):
    simulated = SimulatedACPAgent(tmp_path / "agent.log", "hang")
    sent, stopped = ({"traceparent": f"00-{'a' * 32}-{span * 16}-01"} for span in "12")
    task = Task(adapter(simulated.command), new_call(tmp_path, trace=sent))
    await simulated.reached("hang")
    await collect(task.agent.stop(stop_call(task.call, trace=stopped)))
    assert simulated.received("session/prompt")[0]["params"]["_meta"] == sent
    assert stopped.items() <= simulated.received("session/cancel")[0]["params"]["_meta"].items()
