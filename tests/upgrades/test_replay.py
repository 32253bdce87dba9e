"""`countermand replay` tells a safe change to a delegation from one that strands its runs."""

import asyncio
import sys
from types import ModuleType

import pytest

from countermand.ops.replay import ReplayCheck, histories
from countermand.testing import Behaviour
from tests.support.fleet import eventually, shown

CODE = """
from temporalio import activity, workflow
from countermand import Undo, delegation

@activity.defn
async def pay(amount: int) -> None: ...

@activity.defn
async def notify(amount: int) -> None: ...

@activity.defn
async def refund(undo: Undo[int, None]) -> None:
    assert undo.input > 0

@delegation
async def booking(saga, amount: int):
    await saga.step(pay, amount, undo=refund, undo_attempts=1)
    await saga.gather(*(saga.delegate("agent", n, name=n) for n in ["flight", "room"]))
    return "booked"
"""
PAY = "    await saga.step(pay"
NOTIFY = "await saga.step(notify, 1)"


def version(monkeypatch, old="", new=""):
    module = ModuleType("bookings")
    monkeypatch.setitem(sys.modules, "bookings", module)
    assert old in CODE
    exec(CODE.replace(old, new), vars(module))
    return module


async def open_runs(client, count):
    async def listed():
        found = [history async for history in histories(client)]
        return len(found) == count and found

    return await eventually(listed)


@pytest.fixture
async def booking(fleet, agent, monkeypatch):
    agent.behaviour = Behaviour(then="wait")
    run = await fleet.start(version(monkeypatch).booking, 5)
    await shown(run, lambda outcome: len(outcome.artifacts) == 2)
    return run


async def test_each_kind_of_change_is_judged(fleet, booking, monkeypatch):
    client = await fleet.client()
    [history] = await open_runs(client, 1)

    async def problem(old, new, config=client.config):
        rehearsal = ReplayCheck([version(monkeypatch, old, new)], config, "default")
        return (await rehearsal.check(history)).problem

    assert await problem("", "") is None
    assert await problem('    return "booked"', f"    {NOTIFY}") is None
    assert await problem(PAY, f'    if workflow.patched("notify"): {NOTIFY}\n{PAY}') is None
    assert "pay where this code starts notify" in await problem(PAY, f"    {NOTIFY}\n{PAY}")
    assert "Nondeterminism" in await problem(PAY, f"    await workflow.sleep(1)\n{PAY}")
    assert "invalid input for booking" in await problem("saga, amount: int", "saga, amount: list")
    assert "no delegation called 'booking'" in await problem("def booking", "def reservation")
    # Temporal's own replay finds nothing wrong with the rest.
    assert "flight where this code starts room" in await problem(
        '"flight", "room"', '"room", "flight"'
    )
    assert "the target 'agent'" in await problem('delegate("agent"', 'delegate("other"')
    assert "the undo 'refund'; this code gives None" in await problem("undo=refund, ", "")
    no_agents = client.config.model_copy(update={"agents": {}})
    assert "which the config lacks" in await problem("", "", no_agents)


async def test_a_follow_up_needs_the_undo_that_it_still_owes(fleet, agent, monkeypatch):
    agent.behaviour = Behaviour(then="fail")
    run = await fleet.start(version(monkeypatch).booking, 0)
    assert (await run.outcome()).clean is False
    await run.retry()
    client = await fleet.client()
    [history] = await open_runs(client, 1)
    rehearsal = ReplayCheck([version(monkeypatch, "refund", "repay")], client.config, "default")
    problem = (await rehearsal.check(history)).problem
    assert problem == "pay may need its undo 'refund', which these modules lack"


@pytest.mark.heavy
async def test_the_command_fails_on_a_breaking_change_and_calls_nothing(
    fleet, booking, agent, tmp_path
):
    (tmp_path / "same.py").write_text(CODE)
    (tmp_path / "changed.py").write_text(CODE.replace(PAY, f"    {NOTIFY}\n{PAY}"))
    await open_runs(await fleet.client(), 1)
    same, changed, unknown = await asyncio.gather(
        fleet.cli("replay", "same", "--json", cwd=tmp_path),
        fleet.cli("replay", "changed", cwd=tmp_path),
        fleet.cli("replay", "same", "--id", "nothing", cwd=tmp_path),
    )
    assert (same.code, same.json) == (0, {"checked": 1, "broken": []})
    assert changed.code == 1 and changed.out.startswith(f"{booking.id}: the run started pay")
    assert changed.err.count("\n") == 1 and "workflow.patched()" in changed.err
    assert unknown.code == 1 and unknown.err.startswith("error: there is no run with the id")
    assert len(agent.tasks) == len(agent.working) == 2
