"""The explorer passes a sound delegation, and names the first point of an unsound one."""

import asyncio
import contextlib
import subprocess
import sys
from collections import Counter
from datetime import timedelta
from functools import partial

import pytest
from temporalio import activity, workflow

from countermand import Reply, Saga, Undo, UsageError, delegation, effect, step_key
from countermand.testing import Behaviour, BrokenPoint, explore
from tests.support.fleet import ROOT

pytestmark = pytest.mark.heavy

charges: dict[str, int] = {}
refunds: list[str] = []


@activity.defn
async def charge(amount: int) -> str:
    charges[step_key()] = amount
    return step_key()


@activity.defn
async def charge_without_a_key(amount: int) -> str:
    charges[step_key()] = charges.get(step_key(), 0) + amount
    return step_key()


@activity.defn
async def refund(undo: Undo[int, str]) -> None:
    refunds.append(undo.step_key)
    charges[undo.step_key] = 0


@activity.defn
async def refund_each_time(undo: Undo[int, str]) -> None:
    if undo.step_key in charges:
        charges[undo.step_key] -= undo.input


@activity.defn
async def refund_each_receipt(undo: Undo[int, str]) -> None:
    charges[undo.step_key] = charges[undo.result] - undo.input if undo.result else 0


@activity.defn
async def refund_by_receipt(undo: Undo[int, str]) -> None:
    charges[undo.result.strip()] = 0


@activity.defn
async def withdraw(undo: Undo[str, Reply]) -> None:
    refunds.append(undo.input)


@delegation
async def purchase(saga: Saga, how: dict) -> None:
    step, undo = globals()[how.get("step", "charge")], globals().get(how.get("undo", "refund"))
    await saga.step(step, 5, name="pay", undo=undo, undo_attempts=how.get("attempts", 2))


@delegation
async def order(saga: Saga, adopt: bool) -> None:
    await saga.delegate(purchase, {}, name="shop", adopt=adopt)


@delegation
async def errand(saga: Saga) -> str:
    await saga.delegate("agent", "fetch it", name="fetch", undo=withdraw)
    return await saga.ask("Where to?", name="where")


@delegation
async def final(saga: Saga) -> None:
    await saga.step(charge, 5, name="pay", irreversible=True)


@activity.defn
async def give_back(undo: Undo[dict, str]) -> None:
    refunds.append(undo.result)
    charges[undo.step_key] = 0


@activity.defn
async def give_back_by_receipt(undo: Undo[dict, str]) -> None:
    charges[undo.result or "no receipt"] = 0


@effect(undo=give_back)
async def pay(amount: int) -> str:
    return await charge(amount)


@effect(undo=give_back)
def pay_at_once(amount: int) -> str:
    charges[step_key()] = amount
    return step_key()


@effect(undo=give_back_by_receipt)
async def pay_carelessly(amount: int) -> str:
    return await charge(amount)


@effect(irreversible=True)
async def pay_for_good(amount: int) -> str:
    return await charge(amount)


@activity.defn
async def shopper(tool: str) -> None:
    if tool == "pay_at_once":
        await asyncio.to_thread(pay_at_once, 5)
    else:
        await globals()[tool](5)


@delegation
async def shopping(saga: Saga, tool: str) -> None:
    await saga.step(shopper, tool, on_cancel="interrupt")


@delegation
async def undeclared(saga: Saga) -> None:
    with contextlib.suppress(Exception), saga.as_step("tool", undeclared=True):
        await workflow.execute_activity(charge, 0, start_to_close_timeout=timedelta(minutes=1))
    await saga.step(charge, 5, name="pay", undo=refund)


def all_or_nothing(outcome):
    assert sum(charges.values()) == (5 if outcome.state == "completed" else 0)


def start_afresh():
    charges.clear()
    refunds.clear()


@pytest.fixture
def probe(temporal, agent, tmp_path):
    config = {"agents": {"agent": {"a2a": agent.url}}, "store": {"folder": str(tmp_path)}}
    given = {"check": all_or_nothing, "reset": start_afresh, "config": config}
    return partial(explore, temporal=temporal, **given)


async def test_each_point_of_a_step_and_of_its_undo_is_a_different_situation(probe):
    seen = []

    def check(outcome):
        all_or_nothing(outcome)
        seen.append((outcome.state, len(refunds)))

    found = await probe(purchase, {}, check=check)
    cause = "fail after step pay + "
    assert dict(zip(found.outcomes, seen, strict=True)) == {
        "undisturbed": ("completed", 0),
        "cancel before step pay": ("canceled", 1),
        "fail before step pay": ("failed", 1),
        "cancel during step pay": ("canceled", 1),
        "fail during step pay": ("completed", 0),
        "cancel after step pay": ("canceled", 1),
        "fail after step pay": ("failed", 1),
        cause + "cancel before undo pay": ("canceled", 1),
        cause + "fail before undo pay": ("failed", 1),
        cause + "cancel during undo pay": ("canceled", 1),
        cause + "fail during undo pay": ("failed", 2),
        cause + "cancel after undo pay": ("canceled", 1),
        cause + "fail after undo pay": ("failed", 2),
        "cancel after step pay + fail during undo pay": ("canceled", 2),
    }
    assert found.missed == found.unclean == []


@pytest.mark.parametrize(
    ("how", "point", "problem"),
    [
        ({"undo": None}, "cancel during step pay", "The check raised AssertionError"),
        ({"undo": "refund_each_time"}, "fail after step pay + fail during undo pay", "-5 == 0"),
        ({"undo": "refund_each_receipt"}, "cancel after step pay + fail during undo pay", "-5 =="),
        ({"undo": "refund_by_receipt"}, "cancel before step pay", "pay is undo-failed"),
        ({"step": "charge_without_a_key"}, "fail during step pay", "10 == 5"),
    ],
    ids=[
        "no undo",
        "undo not idempotent",
        "nor with a result",
        "undo needs the result",
        "step not idempotent",
    ],
)
async def test_a_mistake_is_caught_at_its_first_point_which_can_be_run_alone(
    probe, how, point, problem
):
    with pytest.raises(BrokenPoint) as caught:
        await probe(purchase, how)
    report = str(caught.value)
    assert caught.value.point == point
    assert problem in report and f">>> {point.split(' + ')[-1]}" in report
    assert f"only={point!r}" in report

    runs = Counter()
    with pytest.raises(BrokenPoint) as again:
        await probe(purchase, how, only=point, reset=lambda: (start_afresh(), runs.update("+")))
    assert (again.value.point, runs["+"]) == (point, 1)


async def test_a_child_that_is_not_adopted_is_caught_once_it_has_completed(probe):
    with pytest.raises(BrokenPoint, match="5 == 0"):
        await probe(order, False, only="cancel after child shop")
    for point in ("cancel before child shop", "fail during child shop", "fail after child shop"):
        outcome = (await probe(order, True, only=point)).outcomes[point]
        assert outcome.state == ("canceled" if "cancel" in point else "failed")
        assert len(refunds) == ("before" not in point)


async def test_a_send_is_interrupted_on_each_side_of_the_agent(probe, agent):
    async def at(point):
        before = len(agent.tasks)
        found = await probe(errand, only=point, answers={"where": "home"}, check=lambda _: True)
        [child] = found.outcomes[point].children
        return len(agent.tasks) - before, child.stop, child.effect

    assert await at("undisturbed") == (1, None, "kept")
    assert await at("cancel before send fetch") == (0, "not-started", "none")
    assert await at("cancel after send fetch") == (1, "finished", "undone")
    assert await at("cancel during question where") == (1, None, "undone")
    agent.behaviour = Behaviour(then="run")
    assert await at("cancel during send fetch") == (1, "confirmed", "undone")
    assert await at("fail during send fetch") == (1, "confirmed", "undone")
    assert not agent.working


async def test_an_irreversible_step_that_is_cut_off_is_listed_and_not_checked(probe):
    point = "fail after step pay"
    found = await probe(final, only=point, check=lambda _: False)
    assert found.unclean == [point]
    with pytest.raises(BrokenPoint, match="The check returned False"):
        await probe(final, only="undisturbed", check=lambda _: False)


async def test_an_irreversible_step_is_not_tried_again(probe):
    point = "fail during step pay"
    found = await probe(final, only=point, check=lambda _: False)
    assert found.unclean == [point] and found.outcomes[point].state == "failed"


async def test_a_tool_that_declares_nothing_is_listed_wherever_it_is_wound_down(probe):
    point = "cancel after step pay"
    assert (await probe(undeclared, only=point, check=lambda _: False)).unclean == [point]
    assert (await probe(undeclared, only="fail during step pay")).unclean == []


async def test_an_undo_that_has_used_its_attempts_is_left_to_the_follow_up(probe):
    point = "fail after step pay + fail during undo pay"
    with pytest.raises(BrokenPoint, match="The check returned False") as caught:
        await probe(purchase, {"attempts": 1}, only=point, check=lambda _: False)
    assert "operator" not in str(caught.value) and len(refunds) == 2


async def test_each_point_of_an_effect_inside_a_step_is_a_different_situation(probe):
    seen = []

    def check(outcome):
        all_or_nothing(outcome)
        seen.append((outcome.state, [result is not None for result in refunds]))

    found = await probe(shopping, "pay", check=check)
    at = dict(zip(found.outcomes, seen, strict=True))
    assert {point: each for point, each in at.items() if point.endswith("effect pay")} == {
        "cancel before effect pay": ("canceled", [False]),
        "fail before effect pay": ("failed", [False]),
        "cancel during effect pay": ("canceled", [False]),
        "fail during effect pay": ("completed", [False]),
        "cancel after effect pay": ("canceled", [True]),
        "fail after effect pay": ("failed", [False]),
    }
    assert at["fail during step shopper"] == ("completed", [True])
    assert at["fail after step shopper + fail during undo pay"] == ("failed", [True, True])
    assert at["fail after effect pay + fail during undo pay"] == ("failed", [False, False])
    assert found.missed == found.unclean == []


@pytest.mark.parametrize("moment", ["before", "during", "after"])
async def test_an_effect_in_a_thread_is_interrupted_too(probe, moment):
    await probe(shopping, "pay_at_once", only=f"cancel {moment} effect pay_at_once")
    assert [result is not None for result in refunds] == [moment == "after"]


async def test_an_effects_undo_that_needs_its_result_is_caught(probe):
    with pytest.raises(BrokenPoint, match="5 == 0"):
        await probe(shopping, "pay_carelessly", only="cancel during effect pay_carelessly")


async def test_an_irreversible_effect_that_is_cut_off_is_listed_and_not_checked(probe):
    point = "fail during effect pay_for_good"
    assert (await probe(shopping, "pay_for_good", only=point)).unclean == [point]
    assert sum(charges.values()) == 5


@pytest.mark.parametrize(
    ("target", "options", "said"),
    [
        ("final", {}, "takes a @delegation itself"),
        (final, {"only": "somewhere"}, "'somewhere' is not a point"),
        (final, {"only": "fail after step fly"}, "never came to .* it had: step pay"),
        (errand, {}, "give explore.. answers={'where'"),
    ],
)
async def test_a_wrong_call_says_how_to_put_it_right(probe, target, options, said):
    with pytest.raises(UsageError, match=said):
        await probe(target, **options)


_USERS_TEST = """
from countermand import delegation

@delegation
async def greet(saga):
    await saga.delegate("agent", "hello")

async def test_greet(explore, simulated_agent):
    await explore(
        greet,
        config={"agents": {"agent": {"a2a": simulated_agent.url}}},
        check=lambda outcome: len(simulated_agent.tasks) == 1,
        only="cancel after send agent",
    )
"""


@pytest.mark.rare
def test_the_fixtures_work_in_a_users_own_project(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["countermand.testing.fixtures"]')
    (tmp_path / "test_greet.py").write_text(_USERS_TEST)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--asyncio-mode=auto",
        "-o",
        f"pythonpath={ROOT}",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout + done.stderr
