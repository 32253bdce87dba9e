"""An attempt that nobody saw end counts as over on a worker's word, and never on its silence."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio import activity, workflow
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueRequest
from temporalio.common import RetryPolicy

from countermand import Saga, Undo, delegation
from countermand.agents.processes import worker_records
from countermand.model import limits
from tests.saga.clean.test_late_attempts import Around
from tests.saga.clean.test_reset_midway import an_activity_began, export, give_a_workflow_task
from tests.support.fleet import effects, eventually, reset, shown
from tests.support.steps import act

ONCE = RetryPolicy(maximum_attempts=1)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")


@pytest.fixture
def little_slack(monkeypatch):
    monkeypatch.setattr(limits, "ATTEMPT_SLACK", 0.5)


async def asked_again(run, step):
    outcome = await run.retry()
    return outcome.clean, effects(outcome)[step]


@pytest.mark.heavy
async def test_an_attempt_from_before_a_reset_is_over_once_its_worker_says_so(fleet, book):
    book.hold("+file")
    run = await fleet.start(export)
    await book.reached("+file")
    await give_a_workflow_task(await fleet.handle(run))
    await reset((await fleet.client()).temporal, run.id, an_activity_began)
    await run.outcome()
    assert await asked_again(run, "file") == (False, "unknown")
    book.release()
    outcome = await shown(run, lambda outcome: outcome.clean)
    assert effects(outcome) == {"file": "attempted"} and book.log == ["+file"]


@delegation
async def brief(saga: Saga, attempts: int) -> None:
    policy = RetryPolicy(timedelta(minutes=1), maximum_attempts=attempts)
    # A cancel that takes longer than the time-out leaves room for an attempt that nobody knows of.
    await saga.step(act, "work", timeout=0.2 if attempts == 1 else 6, retry_policy=policy)


@pytest.mark.parametrize("attempts", [1, 2], ids=["it fails", "cancelled before its retry"])
@pytest.mark.heavy
async def test_a_worker_that_has_said_so_does_not_begin_the_attempt_later(
    fleet, book, little_slack, monkeypatch, attempts
):
    thawed, over = asyncio.Event(), asyncio.Event()

    async def held_up(attempt):
        await thawed.wait()
        monkeypatch.setattr(limits, "ATTEMPT_SLACK", 600)  # As if its clock were behind.
        try:
            return await attempt()
        finally:
            over.set()

    async def awaits_retry():
        pending = (await handle.describe()).raw_description.pending_activities
        return any(each.attempt == 2 for each in pending)

    await fleet.serve(brief, interceptors=[Around("act", held_up)])
    handle = await fleet.handle(run := await fleet.start(brief, attempts))
    if attempts > 1:
        await eventually(awaits_retry)
        await run.cancel()
    await run.outcome()
    assert effects(await shown(run, lambda outcome: outcome.clean)) == {"act": "attempted"}
    thawed.set()
    await over.wait()
    assert book.begun == []


@delegation
async def twice(saga: Saga) -> None:
    policy = RetryPolicy(timedelta(milliseconds=1), maximum_attempts=2)
    await saga.step(act, "work", timeout=0.2, retry_policy=policy)


@pytest.mark.parametrize("second", ["fails", "is unseen too"])
@pytest.mark.parametrize("is_noted", [True, False], ids=["on this host", "elsewhere"])
@pytest.mark.heavy
async def test_an_earlier_attempt_is_over_only_if_its_worker_is_known(
    fleet, book, little_slack, is_noted, second
):
    async def with_no_word(attempt):
        is_first = activity.info().attempt == 1
        try:
            return await attempt() if is_noted or not is_first else None
        finally:
            if is_first or second != "fails":
                await thawed.wait()

    thawed = asyncio.Event()
    book.failing.add("+work")
    await fleet.serve(twice, interceptors=[Around("act", with_no_word)])
    assert not (await (run := await fleet.start(twice)).outcome()).clean
    if is_noted:
        assert effects(await shown(run, lambda outcome: outcome.clean)) == {"act": "attempted"}
    else:
        assert await asked_again(run, "act") == (False, "unknown")
    thawed.set()


# A worker in a process of its own.


@activity.defn
def write_slowly(order: dict) -> None:
    """Its first attempt outlasts the test."""
    log = Path(order["log"])
    if activity.info().attempt > 1:
        return
    child = subprocess.Popen(["sleep", "600"], **order["child"]) if "child" in order else None
    log.write_text(f"{child.pid if child else ''}\n")
    time.sleep(600)


@activity.defn
async def erase(undo: Undo[dict, None]) -> None:
    with Path(undo.input["log"]).open("a") as log:
        log.write("erased\n")


@delegation(grace=0.1)
async def slow(saga: Saga, order: dict) -> None:
    undo = erase if order.get("undo") else None
    await saga.step(
        write_slowly, order, name="write", timeout=order["timeout"], retry_policy=ONCE, undo=undo
    )


async def begun_elsewhere(fleet, log, **order):
    worker = await fleet.spawn(__name__, start_new_session=True)
    run = await fleet.start("slow", {"log": str(log), **order})
    await eventually(lambda: log.exists() and log.read_text())
    return worker, run


@on_linux
@pytest.mark.heavy
@pytest.mark.rare
async def test_a_frozen_workers_attempt_is_unknown_until_that_worker_is_gone(fleet, tmp_path):
    worker, run = await begun_elsewhere(fleet, tmp_path / "log", timeout=2)
    worker.send_signal(signal.SIGSTOP)
    await fleet.serve(slow)
    await run.outcome()
    assert await asked_again(run, "write") == (False, "unknown")
    worker.kill()
    assert effects(await shown(run, lambda outcome: outcome.clean)) == {"write": "attempted"}


@on_linux
@pytest.mark.heavy
async def test_a_thread_that_died_with_its_worker_is_undone_again(fleet, tmp_path):
    worker, run = await begun_elsewhere(fleet, log := tmp_path / "log", timeout=0.1, undo=True)
    await run.outcome()
    await eventually(lambda: "erased" in log.read_text())
    await fleet.serve(slow)
    assert await asked_again(run, "write") == (False, "unknown")
    before = log.read_text().count("erased")
    worker.kill()
    assert effects(await shown(run, lambda outcome: outcome.clean)) == {"write": "undone"}
    assert log.read_text().count("erased") > before


@on_linux
@pytest.mark.heavy
@pytest.mark.rare
async def test_a_program_that_outlives_its_worker_keeps_its_step_unknown(fleet, tmp_path):
    worker, run = await begun_elsewhere(fleet, log := tmp_path / "log", timeout=2, child={})
    worker.kill()
    try:
        await fleet.serve(slow)
        await run.outcome()
        assert await asked_again(run, "write") == (False, "unknown")
    finally:
        os.kill(int(log.read_text()), signal.SIGKILL)
    await shown(run, lambda outcome: outcome.clean)


LEAVES_A_CHILD = """
import os, subprocess, sys
from countermand.agents.processes import worker_records as records
name, os.environ[records.VARIABLE] = records.own_name(), str(os.getpid())
child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, **eval(sys.argv[1]))
print(name, child.pid)
"""


@on_linux
@pytest.mark.heavy
@pytest.mark.parametrize("how", [{"env": {}}, {"start_new_session": True}], ids=str)
async def test_a_process_is_gone_only_with_its_children_and_where_it_ran(how, monkeypatch):
    command = sys.executable, "-c", LEAVES_A_CHILD, str(how)
    worker = await asyncio.create_subprocess_exec(
        *command, stdout=subprocess.PIPE, start_new_session=True
    )
    name, child = (await worker.communicate())[0].decode().split()
    try:
        assert not worker_records.is_gone(name)
    finally:
        os.kill(int(child), signal.SIGKILL)
    await eventually(lambda: worker_records.is_gone(name))
    assert not worker_records.is_gone(worker_records.own_name())
    assert not worker_records.is_gone("0" * 12)
    monkeypatch.setattr(worker_records, "_place", lambda: "another container")
    assert not worker_records.is_gone(name)


# A step that no worker took.


@delegation
async def posting(saga: Saga, order: dict) -> None:
    policy = RetryPolicy(timedelta(minutes=1), maximum_attempts=order["attempts"])
    with saga.as_step("letter", irreversible=True, retry_policy=policy):
        await workflow.execute_activity(
            "post", task_queue=order["queue"], start_to_close_timeout=timedelta(minutes=1)
        )


@pytest.mark.parametrize(
    ("is_taken", "expected"), [(False, (True, "none")), (True, (False, "unknown"))]
)
async def test_an_irreversible_step_that_no_worker_took_had_no_effect(fleet, is_taken, expected):
    client, queue = (await fleet.client()).temporal, f"{fleet.queue}-post"
    run = await fleet.start(posting, {"queue": queue, "attempts": 1 + is_taken})
    await shown(run, lambda outcome: outcome.steps)
    if is_taken:  # It fails, and is cancelled as it waits for its retry.
        poll = PollActivityTaskQueueRequest(
            namespace=client.namespace, task_queue=TaskQueue(name=queue)
        )
        task = await client.workflow_service.poll_activity_task_queue(poll)
        await client.get_async_activity_handle(task_token=task.task_token).fail(ConnectionError())
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, effects(outcome)["letter"]) == expected
