"""A run that is not getting on says why, and an error says where it was raised."""

import inspect
import re
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from countermand import Saga, Undo, delegation
from countermand.client import versions
from countermand.model.tracebacks import place_in
from tests.support.fleet import eventually, shown
from tests.support.steps import do

QUICKLY = RetryPolicy(timedelta(milliseconds=10), backoff_coefficient=1, maximum_attempts=9)


def line_of(function, text):
    lines, first = inspect.getsourcelines(getattr(function, "function", function))
    return f"client/test_stuck.py:{first + next(n for n, x in enumerate(lines) if text in x)}"


@activity.defn
async def charge(failures: int) -> None:
    pause = timedelta(hours=1) if activity.info().attempt == failures else None
    raise ApplicationError("the bank is down", next_retry_delay=pause)


@activity.defn
async def refund(undo: Undo[str, str]) -> None:
    raise ApplicationError("no refunds today", next_retry_delay=timedelta(hours=1))


@delegation
async def paying(saga: Saga, failures: int) -> None:
    await saga.step(charge, failures, retry_policy=QUICKLY)


@delegation
async def ordering(saga: Saga, failures: int) -> None:
    await saga.delegate(paying, failures)


def warns(text):
    return lambda outcome: any(text in warning for warning in outcome.warnings or ())


async def test_a_step_that_keeps_failing_gives_its_attempt_its_error_and_its_next_try(fleet):
    await fleet.serve(ordering, paying)
    stuck, hiccup = await fleet.start(ordering, 6), await fleet.start(paying, 1)
    [warning] = (await shown(stuck, warns("attempt 7"))).warnings
    assert re.fullmatch(
        r"paying/charge will have attempt 7 of 9 at [-\d]+ [:\d]+ UTC; the last one failed: "
        rf"the bank is down \(at {line_of(charge, 'raise')}\)",
        warning,
    )
    await shown(hiccup, warns("attempt 2"))
    client = await fleet.client()

    async def listed():
        return [
            run
            for run in await client.runs(needs_attention=True)
            if "charge" in (run.trouble or "")
        ]

    [run] = await eventually(listed)
    assert run.id == f"{stuck.id}/paying" and "attempt 7 of 9" in run.trouble
    assert warning in (await fleet.cli("show", stuck.id)).out
    await stuck.cancel()
    assert (await stuck.outcome()).warnings is None


@delegation
async def refunding(saga: Saga) -> None:
    await do(saga, "card", undo=refund)
    raise RuntimeError("no seats")


async def test_so_does_an_undo(fleet, book):
    outcome = await shown(await fleet.start(refunding), warns("the undo of card will have"))
    assert "attempt 2 of 5" in outcome.warnings[0] and "no refunds today" in outcome.warnings[0]


@delegation
async def far_away(saga: Saga) -> None:
    await do(saga, "card", host="gone", undo=None)


async def test_work_that_no_worker_takes_names_its_task_queue(fleet, book, monkeypatch):
    monkeypatch.setattr(versions, "UNTAKEN_SECONDS", 1)
    client = await fleet.client()
    run = await client.start(far_away)
    outcome = await shown(run, warns(f"no worker has taken the workflow task of {run.id}"))
    assert repr(fleet.queue) in outcome.warnings[0]

    async def is_listed():
        return run.id in [each.id for each in await client.runs(needs_attention=True)]

    await eventually(is_listed)
    await fleet.serve(far_away)
    outcome = await shown(run, warns("no worker has taken card"))
    assert f"'{fleet.queue}@gone'" in outcome.warnings[0]
    await run.cancel()
    await run.outcome()


def price(seat):
    return {"1A": 100}[seat]


async def quote(saga, seat):
    return price(seat)


@activity.defn
async def look_up(seat: str) -> int:
    return price(seat)


@delegation
async def buggy(saga: Saga, where: str) -> int:
    if where == "step":
        return await saga.step(look_up, "2B", retry_policy=RetryPolicy(maximum_attempts=1))
    if where == "child":
        return await saga.delegate(buggy, "code")
    return await (saga.branch(quote, "2B") if where == "branch" else quote(saga, "2B"))


@pytest.mark.parametrize("where", ["code", "branch", "step", "child"])
async def test_a_bug_gives_its_file_and_line(fleet, where):
    outcome = await (await fleet.start(buggy, where)).outcome()
    [culprit] = outcome.steps + outcome.children or [outcome]
    assert "KeyError" in outcome.error and culprit.error_at == line_of(price, "return")


def test_the_place_is_in_the_users_package_even_if_that_is_installed():
    packages = ["temporalio/worker.py", "acme/steps.py", "acme/bank.py", "httpx/_client.py"]
    frames = [
        f'  File "/v/site-packages/{name}", line {n}, in f' for n, name in enumerate(packages)
    ]
    assert place_in("\n".join(frames)) == "acme/bank.py:2"
    assert place_in(frames[0]) is None


async def test_the_temporal_ui_has_a_summary_of_the_run(fleet):
    run = await fleet.start(buggy, "code", principal="ann", labels={"tenant": "acme"})
    described = await (await fleet.handle(run)).describe()
    assert await described.static_summary() == "`buggy for ann tenant=acme`"


@activity.defn
async def long_winded() -> None:
    raise ApplicationError("the bank is down", "x" * 10_000, next_retry_delay=timedelta(hours=1))


@delegation
async def verbose(saga: Saga) -> None:
    await saga.step(long_winded)


async def test_an_error_that_temporal_has_cut_short_still_gives_its_cause(fleet):
    [warning] = (await shown(await fleet.start(verbose), warns("attempt 2"))).warnings
    assert "the bank is down" in warning
