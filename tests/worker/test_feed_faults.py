"""The promises hold with the feed dead, slow and repeating, whatever a cancel races."""

import asyncio
import random

import pytest

from countermand import ChildFailed, Saga, delegation
from countermand.testing import Behaviour
from tests.support.fleet import shown
from tests.support.steps import ask, do, recall


@pytest.fixture(params=["sound", "dead", "slow", "repeating"])
def feed_fault(request):
    return request.param


@delegation
async def order(saga: Saga, name: str) -> None:
    await do(saga, f"{name}-hold")
    try:
        await ask(saga, name, undo=recall)
    except ChildFailed:
        await do(saga, f"{name}-fallback")
    if name.startswith("commits"):
        await saga.commit()
        await ask(saga, f"{name}-after")


@delegation
async def nest(saga: Saga, name: str) -> None:
    await saga.delegate(order, name, adopt=True)


@pytest.mark.heavy
async def test_a_cancel_that_races_a_commit_a_completion_or_a_fallback(fleet, agent, book):
    agent.behaviour, agent.when = Behaviour(then="wait"), {"after": Behaviour(pace=0.1)}
    await fleet.serve(nest)
    dice = random.Random(1)

    async def race(name, top):
        run = await fleet.start(top, name)
        await shown(run, lambda outcome: outcome.artifacts)
        task, delay = agent.task(name), dice.uniform(-0.05, 0.05)
        end = (lambda: task.stop("failed")) if name.startswith("fails") else task.release
        asyncio.get_running_loop().call_later(max(delay, 0), end)
        await asyncio.sleep(max(-delay, 0))
        await run.cancel()
        outcome = await run.outcome()
        own = outcome if top is order else outcome.children[0]
        assert outcome.clean and not task.working
        after = agent.entries("started", f"{name}-after")
        assert not agent.entries("cancel", f"{name}-after")
        if after or outcome.state == "completed":
            assert own.state == "completed" and f"{name}-hold" in book.standing
        else:
            assert not {each for each in book.standing if each.startswith(name)}

    for top in (order, nest):
        kinds = ("commits", "completes", "fails")
        await asyncio.gather(
            *(race(f"{kind}.{top.name}.{n}.", top) for kind in kinds for n in (1, 2))
        )


async def test_a_whole_tree_stops_and_keeps_its_output(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    run = await fleet.start(nest, "task")
    await shown(run, lambda outcome: outcome.artifacts)
    await run.cancel("first", by="shop")
    await run.cancel("second")
    outcome = await run.outcome()
    assert book.log == ["+task-hold", "-task", "-task-hold"] and not agent.working
    assert {undo.reason.code for undo in book.undos.values()} == {"first"}
    assert outcome.clean and outcome.artifacts[0].text == agent.task().output
