"""A message that may have begun a task which the run does not know keeps it from being clean."""

import pytest
from starlette.responses import JSONResponse, Response

from countermand import Saga, delegation
from countermand.testing import Behaviour, SimulatedAgent
from tests.agents.a2a.stubs import result, stub
from tests.support.fleet import eventually, shown, stops
from tests.support.steps import ask

pytestmark = pytest.mark.heavy


@delegation
async def errand(saga: Saga) -> None:
    await ask(saga, "task")


@pytest.mark.parametrize("listing", [True, False])
async def test_a_send_that_is_repeated_does_not_hide_the_first_task(fleet, listing):
    plans = iter(
        [Behaviour(reply="dropped", then="wait", listed_after=3600), Behaviour(then="wait")]
    )
    async with SimulatedAgent(lambda _: next(plans), listing=listing) as agent:
        fleet.config["agents"]["agent"] = {
            "a2a": agent.url,
            "lost_send": "resend",
            "look_up_for": 0,
        }
        run = await fleet.start(errand)
        await shown(run, lambda outcome: outcome.artifacts)
        first, second = agent.tasks
        first.behaviour = Behaviour()
        second.release()
        outcome = await run.outcome()
        assert first.working is not listing
    assert (outcome.state, outcome.clean) == ("completed", False)
    assert (first.id if listing else "cannot be looked up") in outcome.children[0].detail


async def test_a_repeated_send_is_unclean_though_the_agent_has_forgotten_the_first(fleet, agent):
    plans = iter([Behaviour(reply="dropped", listed_after=3600), Behaviour(then="wait")])
    agent.behaviour = lambda _: next(plans)
    fleet.config["agents"]["agent"] |= {"lost_send": "resend", "look_up_for": 0}
    run = await fleet.start(errand)
    await agent.wait_for("started", 2)
    del agent.by_id[agent.tasks[0].id]
    agent.release()
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean) == ("completed", False)
    assert "the agent lists no other" in outcome.children[0].detail


async def test_an_answer_whose_reply_was_lost_may_have_begun_a_task(fleet):
    states = {}

    def task(id):
        return {"id": id, "contextId": "c", "status": {"state": f"TASK_STATE_{states[id]}"}}

    def takes_answers_as_tasks(request):
        if request.sent["method"] == "GetTask":
            return result(task(request.sent["params"]["id"]))
        id = f"task-{len(states)}"
        states[id] = ["INPUT_REQUIRED", "WORKING", "COMPLETED"][len(states)]
        return Response(status_code=504) if id == "task-1" else result({"task": task(id)})

    async with stub(takes_answers_as_tasks) as server:
        fleet.config["agents"]["agent"] = {"a2a": server.url}
        run = await fleet.start(errand)
        for sends in (2, 3):
            await shown(run, lambda outcome: outcome.questions)
            await run.answer("this one")
            await eventually(lambda: len(states) == sends)  # noqa: B023
        outcome = await run.outcome()
    assert states["task-1"] == "WORKING"
    assert (outcome.state, outcome.clean) == ("completed", False)


async def test_only_a_status_that_proves_it_makes_a_send_not_started(fleet):
    statuses = {302: False, 409: False, 424: False, 500: False, 400: True, 401: True, 422: True}

    def refuse(request):
        if request.sent["method"] == "ListTasks":
            return Response(status_code=501)
        status = int(request.sent["params"]["message"]["parts"][0]["text"])
        return JSONResponse({"error": {"code": -32602}}, status, {"location": "/done"})

    async with stub(refuse) as server:
        fleet.config["agents"]["agent"] = {"a2a": server.url}
        runs = {status: await fleet.start(relay, str(status), grace=0) for status in statuses}
        outcomes = {status: await run.outcome() for status, run in runs.items()}
    assert {status: (o.clean, stops(o)["agent"]) for status, o in outcomes.items()} == {
        status: (proves, "not-started" if proves else "unconfirmed")
        for status, proves in statuses.items()
    }


@delegation
async def relay(saga: Saga, message: str) -> None:
    await saga.delegate("agent", message)
