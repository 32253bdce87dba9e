"""A2A agents in whole runs: Temporal, a worker and the Outcome, judged by the agent's log."""

import asyncio
from contextlib import aclosing

import pytest
from starlette.responses import JSONResponse, Response

from countermand import Saga, delegation
from countermand.agents.a2a import client
from countermand.agents.a2a.settings import A2ASettings
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.remote import Remote
from countermand.model.calls import Call
from countermand.testing import Behaviour, SimulatedAgent
from countermand.testing.loopback import Loopback
from countermand.worker.serve import running
from tests.agents.a2a.delegations import conversation, errand, text_of
from tests.agents.a2a.stubs import greeting, result, stub
from tests.support.fleet import effects, eventually, shown, stops
from tests.support.steps import recall

REFUSALS = {
    "internal-error": "refused: the cancel gave internal error",
    "unsupported": "refused: the cancel gave unsupported",
    "not-cancelable": "refused: the cancel gave not cancelable",
    "not-found": "not found: the cancel gave not found",
    "silence": "unreachable: the cancel gave no answer",
}


def children(outcome):
    return {child.name: child for child in outcome.children}


async def test_each_refused_cancel_is_named_and_holds_up_no_sibling(fleet, agent, book):
    stopping = ["stop-with-error", "stop-silently", "stop"]
    ways = [*REFUSALS, *stopping]
    agent.behaviour = lambda way: Behaviour(then="wait", on_cancel=way)
    fleet.config["agents"] = {way: {"a2a": agent.url} for way in ways}
    run = await fleet.start(errand, {way: way for way in ways}, grace=2)
    await shown(run, lambda outcome: sum(bool(c.task_id) for c in outcome.children) == len(ways))
    await run.cancel()
    assert (await run.outcome()).clean is False

    # On a slow machine some of this is learned after the grace, by the follow-up.
    def all_is_known(outcome):
        known = children(outcome)
        return all(known[way].effect == "undone" for way in stopping) and all(
            (known[way].detail or "").startswith(words) for way, words in REFUSALS.items()
        )

    outcome = await shown(run, all_is_known)
    assert {task.message for task in agent.working} == set(REFUSALS)
    assert stops(outcome) == {
        way: "unconfirmed" if way in REFUSALS else "confirmed" for way in ways
    }
    assert sorted(book.log) == sorted(["+hold", "-hold", *(f"-{way}" for way in stopping)])
    assert (outcome.state, outcome.clean) == ("canceled", False)
    for way in stopping:
        assert children(outcome)[way].task_id in {read.task_id for read in agent.entries("get")}


@pytest.mark.parametrize(
    "options", [{}, {"dialect": "agno"}, {"keeps_context": False}], ids=["1.0", "agno", "its-own"]
)
async def test_a_second_task_continues_the_context_of_the_first(fleet, options):
    async with SimulatedAgent(lambda text: Behaviour(chunks=[text.upper()]), **options) as agent:
        fleet.config["agents"]["agent"] = {"a2a": agent.url}
        run = await fleet.start(conversation, ["one", "two"])
        await agent.wait_for("started")
        agent.keeps_context = True
        outcome = await run.outcome()
    assert outcome.result == ["ONE", "TWO"]
    assert agent.task("one").context_id == agent.task("two").context_id


async def test_a_question_is_answered_in_its_own_task(fleet, agent):
    agent.behaviour = Behaviour(chunks=["Paris or Rome? "], then="ask", question="Which city?")
    run = await fleet.start(conversation, ["plan a trip"])
    asking = await shown(run, lambda outcome: outcome.questions)
    assert (asking.state, asking.questions[0].text) == ("input-required", "Which city?")
    await run.answer("Rome")
    assert (await run.outcome()).result == ["Paris or Rome? Rome"]
    assert [message.text for message in agent.task().messages] == ["plan a trip", "Rome"]


class Forking:
    """An agent that takes an answer as a new task. Its reply to one waits for `may_reply`."""

    def __init__(self):
        self.states = {}
        self.may_reply = asyncio.Event()

    async def __call__(self, request):
        method, params = request.sent["method"], request.sent["params"]
        id = params.get("id") or f"t{len(self.states) + 1}"
        if method == "SendMessage":
            self.states[id] = "WORKING" if self.states else "INPUT_REQUIRED"
            if id != "t1":
                await self.may_reply.wait()
        elif method == "CancelTask":
            self.states[id] = "CANCELED"
        task = {"id": id, "status": {"state": f"TASK_STATE_{self.states[id]}"}}
        return result(task | {"artifacts": [{"artifactId": id, "parts": [{"text": id}]}]})


@pytest.mark.parametrize("reply", ["before the cancel", "after the stop", "never"])
async def test_an_answer_that_starts_a_new_task_is_stopped_there_or_reported(
    fleet, reply, monkeypatch
):
    monkeypatch.setattr(Remote, "lag_seconds", 0.2 if reply == "never" else 60)
    async with stub(agent := Forking()) as server:
        fleet.config["agents"]["agent"] = {"a2a": server.url}
        run = await fleet.start(conversation, ["go"])
        await shown(run, lambda outcome: outcome.questions)
        await run.answer("yes")
        await eventually(lambda: "t2" in agent.states)
        if reply == "before the cancel":
            agent.may_reply.set()
            await shown(run, lambda outcome: "t2" in text_of(outcome))
        await run.cancel()
        if reply == "after the stop":
            # A second cancel shows that the run has had the first one's read-back.
            await eventually(lambda: cancels_at(server) > 1)
            agent.may_reply.set()
        outcome = await run.outcome()
        agent.may_reply.set()
    [child] = outcome.children
    if reply == "never":
        assert (outcome.clean, agent.states["t2"]) == (False, "WORKING")
        assert "may have begun a task" in child.detail
    else:
        assert (outcome.clean, agent.states["t2"], child.task_id) == (True, "CANCELED", "t2")


@pytest.mark.parametrize("cut", ["the grace ends", "the worker leaves"])
@pytest.mark.heavy
async def test_an_answer_whose_fate_is_never_learned_stays_unclean(fleet, cut):
    async with stub(agent := Forking()) as server:
        fleet.config["agents"]["agent"] = {"a2a": server.url}
        client = await fleet.client()
        async with running(client, [conversation]):
            run = await client.start(conversation, ["go"], grace=1 if "grace" in cut else 60)
            await shown(run, lambda outcome: outcome.questions)
            await run.answer("yes")
            await eventually(lambda: "t2" in agent.states)
            await run.cancel()
            await (run.outcome() if "grace" in cut else eventually(lambda: cancels_at(server) > 1))
        await fleet.serve(conversation)
        outcome = await shown(run, lambda o: o.settled and o.children[0].state == "canceled")
        agent.may_reply.set()
    assert (outcome.clean, agent.states) == (False, {"t1": "CANCELED", "t2": "WORKING"})


@pytest.mark.heavy
async def test_a_task_that_took_its_answer_is_confirmed_without_its_watcher(fleet):
    async with stub(agent := Forking()) as server:
        agent.may_reply.set()
        fleet.config["agents"]["agent"] = {"a2a": server.url}
        owner = await fleet.spawn("tests.agents.a2a.delegations")
        run = await fleet.start("conversation", ["go"], grace=8)
        await shown(run, lambda outcome: outcome.questions)
        await run.answer("yes")
        await shown(run, lambda outcome: outcome.children[0].task_id == "t2")
        owner.kill()
        await fleet.serve(conversation)
        await run.cancel()
        assert (await run.outcome()).clean and agent.states["t2"] == "CANCELED"


def cancels_at(server):
    return sum((each.sent or {}).get("method") == "CancelTask" for each in server.requests)


async def test_a_broken_agent_fails_its_child_and_is_stopped_with_its_sibling(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    agent.when = {"broken": Behaviour(then="wait", broken="html", reply="late", reply_delay=600)}
    fleet.config["agents"]["other"] = {"a2a": agent.url}
    run = await fleet.start(errand, {"agent": "broken", "other": "sound"})
    await agent.wait_for("started", 2)
    agent.reply_now()
    outcome = await run.outcome()
    assert "HTML, not JSON" in outcome.error
    assert (outcome.state, outcome.clean, agent.working) == ("failed", True, [])
    assert book.log == ["+hold", "-sound", "-broken", "-hold"]


async def test_a_rate_limited_send_is_retried_and_makes_one_task(fleet, agent):
    agent.behaviour = Behaviour(reply="rate-limited")
    outcome = await (await fleet.start(conversation, ["go"])).outcome()
    assert outcome.result == [agent.task().output]
    assert len(agent.entries("send")) == 2


async def test_a_secret_reaches_the_agent_and_no_history_log_or_error(fleet):
    secret = "s3cret/0123456789+"

    def echo(request):
        said = f"you sent {request.headers['authorization']} and {request.headers['x-api-key']}"
        params = request.sent["params"]
        if request.sent["method"] == "SendMessage" and "greet" in str(params):
            return greeting(said)
        if request.sent["method"] == "SendMessage":
            return result({"id": "t1", "status": {"state": "TASK_STATE_WORKING"}})
        return JSONResponse({"detail": said}, 403)

    async with stub(echo) as server:
        keys = {"token_env": "AGENT_SECRET", "api_key_env": "AGENT_SECRET", "patience": 0.2}
        fleet.config["agents"]["agent"] = {"a2a": server.url, **keys}
        with (log := fleet.folder / "log").open("w") as errors:
            environment = {"AGENT_SECRET": secret, "COUNTERMAND_LOG_LEVEL": "debug"}
            await fleet.spawn(errand.function.__module__, env=environment, stderr=errors)
        run = await fleet.start("conversation", ["greet", "work"], grace=1)
        await run.outcome()
        outcome = await shown(run, lambda outcome: "refused" in outcome.children[1].detail)
    assert server.requests[-1].headers["authorization"] == f"Bearer {secret}"
    places = {
        "history": b"".join(
            event.SerializeToString()
            for event in (await (await fleet.handle(run)).fetch_history()).events
        ).decode(errors="replace"),
        "log": log.read_text(),
        "output": text_of(outcome),
        "error": outcome.error,
        "detail": outcome.children[1].detail,
    }
    for place, text in places.items():
        assert "Bearer [secret] and [secret]" in text, place
        assert "0123456789" not in text, place


async def test_an_agent_on_the_official_sdk_is_stopped_mid_stream(fleet, book, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")
    from tests.agents.a2a.official import Counter, app

    counter = Counter()
    async with Loopback(app(counter)) as server:
        fleet.config["agents"]["agent"] = {"a2a": server.url}
        run = await fleet.start(errand, {"agent": "count"})
        await shown(run, text_of)
        assert counter.running
        await run.cancel()
        outcome = await run.outcome()
        assert not counter.running
    assert (outcome.state, outcome.clean) == ("canceled", True)
    assert (stops(outcome), effects(outcome)) == ({"agent": "confirmed"}, {"hold": "undone"})
    assert (text_of(outcome), outcome.artifacts[0].complete) == ("".join(counter.written), False)
    assert book.log == ["+hold", "-count", "-hold"]


@delegation
async def undoable(saga: Saga) -> None:
    await saga.delegate("agent", "task", name="task", undo=recall)


@pytest.mark.parametrize("lost_task", ["unconfirmed", "ended"])
async def test_a_forgotten_task_has_ended_only_if_the_config_says_so(
    fleet, agent, book, lost_task, monkeypatch
):
    monkeypatch.setattr(client, "_FORGOTTEN_AFTER", 0)
    agent.behaviour = Behaviour(then="wait")
    fleet.config["agents"]["agent"]["lost_task"] = lost_task
    run = await fleet.start(undoable, grace=60 if lost_task == "ended" else 1)
    task = await eventually(lambda: agent.tasks and agent.task())
    await shown(run, lambda outcome: [each.text for each in outcome.artifacts] == [task.output])
    task.abandon()
    agent.by_id.clear()
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, book.log) == ((True, ["-task"]) if lost_task == "ended" else (False, []))
    assert [artifact.text for artifact in outcome.artifacts] == [task.output]


async def test_a_bare_404_never_shows_that_a_task_has_ended(monkeypatch):
    monkeypatch.setattr(client, "_FORGOTTEN_AFTER", 0)
    async with stub(lambda request: Response(status_code=404)) as proxy:
        settings = A2ASettings(a2a=proxy.url, lost_task="ended")
        async with aclosing(client.A2AClient(settings)) as agent:
            for _ in range(2):
                with pytest.raises(AgentError, match="404"):
                    await agent.get(Call(key="k", agent="a", task_id="t"))
