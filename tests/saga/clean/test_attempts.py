"""An attempt that passes its time-out is ended, or else its step is not called clean."""

import asyncio
import contextlib
import sys
import threading

import psutil
import pytest
from temporalio import activity
from temporalio.common import RetryPolicy

import countermand
from countermand import NoEffect, Saga, StepFailed, delegation
from tests.support import steps
from tests.support.fleet import effects, eventually
from tests.support.steps import revert

ONCE = RetryPolicy(maximum_attempts=1)
may_end = threading.Event()


@pytest.fixture(autouse=True)
def threads_end():
    may_end.clear()
    yield
    may_end.set()


def block():
    may_end.wait(60)


@activity.defn
async def awaits() -> None:
    try:
        await asyncio.Future()
    finally:
        steps.current.log.append("ended")


@activity.defn
async def in_thread() -> None:
    await asyncio.to_thread(block)


@activity.defn
def synchronous() -> None:
    block()


@activity.defn
async def deaf() -> None:
    while not may_end.is_set():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0.05)


@delegation
async def hurried(saga: Saga, step: str) -> None:
    with contextlib.suppress(StepFailed):
        await saga.step(globals()[step], name="step", timeout=0.3, retry_policy=ONCE)


async def test_an_attempt_is_ended_at_its_time_out(fleet, book):
    outcome = await (await fleet.start(hurried, "awaits")).outcome()
    assert book.log == ["ended"]
    assert outcome.clean and effects(outcome) == {"step": "attempted"}


async def test_an_attempt_that_cannot_be_ended_is_unknown(fleet, book):
    runs = [
        await fleet.start(hurried, step, grace=0.1) for step in ("in_thread", "synchronous", "deaf")
    ]
    outcomes = [await run.outcome() for run in runs]
    may_end.set()
    assert [(o.clean, effects(o)) for o in outcomes] == [(False, {"step": "unknown"})] * 3


@activity.defn
async def second_thoughts(then: str) -> str:
    if activity.info().attempt == 1:
        steps.current.log.append(f"+{then}")
        await (asyncio.Future() if then == "refunded" else asyncio.to_thread(block))
    if then != "succeeds":
        raise NoEffect("the card was declined")
    return then


@delegation
async def retried(saga: Saga, then: str) -> None:
    policy = RetryPolicy(maximum_attempts=2, initial_interval=ONCE.initial_interval / 100)
    undo = revert if then == "refunded" else None
    await saga.step(second_thoughts, then, name="pay", undo=undo, timeout=0.3, retry_policy=policy)


async def test_no_effect_speaks_only_for_its_own_attempt(fleet, book):
    outcome = await (await fleet.start(retried, "refunded")).outcome()
    assert book.log == ["+refunded", "-refunded"]
    assert outcome.clean and effects(outcome) == {"pay": "undone"}


async def test_an_attempt_that_still_runs_is_unknown_whatever_a_later_one_does(fleet, book):
    runs = [await fleet.start(retried, then, grace=0.1) for then in ("declines", "succeeds")]
    outcomes = [await run.outcome() for run in runs]
    may_end.set()
    assert [(o.clean, effects(o)["pay"]) for o in outcomes] == [(False, "unknown")] * 2


DAEMON = """
import os, sys, time
if os.fork() == 0:
    os.setsid()
    open(sys.argv[1], "w").write(str(os.getpid()))
    time.sleep(600)
while not os.path.getsize(sys.argv[1]):
    time.sleep(0.01)
print("started")
time.sleep(float(sys.argv[2]))
"""


@activity.defn
async def daemonize(arguments: list[str]) -> str:
    done = await countermand.run_command([sys.executable, "-S", "-c", DAEMON, *arguments])
    return done.stdout.decode()


@delegation
async def commanding(saga: Saga, arguments: list[str]) -> str:
    return await saga.step(daemonize, arguments)


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_commands_daemon_does_not_outlive_its_step(fleet, tmp_path, cancelled):
    (pid := tmp_path / "pid").touch()
    run = await fleet.start(commanding, [str(pid), str(600 * cancelled)])
    await eventually(pid.read_text)
    if cancelled:
        await run.cancel()
    outcome = await run.outcome()
    assert not psutil.pid_exists(int(pid.read_text()))
    assert outcome.clean and outcome.result == (None if cancelled else "started\n")


@pytest.mark.parametrize("turns", range(1, 10))
async def test_a_command_can_be_cancelled_at_any_moment_of_its_start(turns):
    running = asyncio.create_task(countermand.run_command(["sleep", "600"]))
    for _ in range(turns):
        await asyncio.sleep(0)
    running.cancel()
    await asyncio.wait([running], timeout=60)
    assert running.cancelled()


async def test_a_command_that_is_not_there_is_named():
    with pytest.raises(OSError, match="no-such-program could not be started"):
        await countermand.run_command(["no-such-program"])
