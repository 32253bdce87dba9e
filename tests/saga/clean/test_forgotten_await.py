"""A call that is thrown away fails its run before anything further starts."""

import asyncio
import inspect

import pytest

from countermand import Saga, delegation
from tests.support.fleet import effects
from tests.support.steps import act, do


@delegation
async def careless(saga: Saga, call: str) -> None:
    await do(saga, "hold")
    if call == "approve":
        saga.approve("Charge?")
    if call == "step":
        saga.step(act, "check")
    if call == "delegate":
        saga.delegate("agent", "check")
    if call == "commit":
        saga.commit()
    if call == "gather":
        saga.gather(do(saga, "check"))
    if call == "ask" and saga.ask("Charge?"):
        pass
    await do(saga, "charge")


@pytest.mark.parametrize("call", ["approve", "step", "delegate", "commit", "gather", "ask"])
async def test_a_forgotten_await_lets_no_charge_through(fleet, agent, book, call):
    outcome = await (await fleet.start(careless, call)).outcome()
    assert book.log == ["+hold", "-hold"] and not agent.tasks
    lines, first = inspect.getsourcelines(careless.function)
    line = first + next(n for n, text in enumerate(lines) if f"saga.{call}(" in text)
    assert (outcome.state, outcome.clean) == ("failed", True)
    assert f"saga.{call}()" in outcome.error and f"forgotten_await.py:{line}" in outcome.error


@delegation
async def prudent(saga: Saga) -> None:
    later, _spare = do(saga, "later"), do(saga, "spare")
    await asyncio.create_task(do(saga, "first"))
    await later


async def test_work_may_be_kept_for_later_and_is_listed_if_it_is_never_used(fleet, book):
    outcome = await (await fleet.start(prudent)).outcome()
    assert book.log == ["+first", "+later"] and outcome.state == "completed"
    assert effects(outcome) == {"first": "kept", "later": "kept", "spare": "none"}
    assert "never awaited" in outcome.steps[-1].detail
