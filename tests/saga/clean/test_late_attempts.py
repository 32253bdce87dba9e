"""An attempt that a frozen worker has taken can act long after Temporal has given it up."""

import asyncio
import contextlib
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueRequest
from temporalio.common import RetryPolicy
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import ActivityInboundInterceptor, Interceptor

from countermand import NoEffect, Saga, delegation
from countermand.model import limits, names
from countermand.worker.steps import attempts
from tests.support import steps
from tests.support.fleet import effects, eventually
from tests.support.steps import act

pytestmark = pytest.mark.heavy

TIMEOUT = 3
AT_ONCE = RetryPolicy(timedelta(milliseconds=1), maximum_attempts=3)


class Around(Interceptor):
    """Runs each attempt at the activity `name` as `await wrapper(attempt)`."""

    def __init__(self, name, wrapper):
        self.name, self.wrapper = name, wrapper

    def intercept_activity(self, next):
        name, wrapper = self.name, self.wrapper

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                if activity.info().activity_type != name:
                    return await next.execute_activity(input)
                return await wrapper(lambda: next.execute_activity(input))

        return Inbound(next)


async def work_elsewhere(queue):
    await workflow.execute_activity(
        "work",
        task_queue=queue,
        start_to_close_timeout=timedelta(seconds=TIMEOUT),
        retry_policy=RetryPolicy(timedelta(minutes=1)),
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )


async def take(client, queue):
    """As a worker does that then freezes."""
    request = PollActivityTaskQueueRequest(
        namespace=client.namespace, task_queue=TaskQueue(name=queue)
    )
    task = await client.workflow_service.poll_activity_task_queue(request)
    return client.get_workflow_handle(task.workflow_execution.workflow_id)


async def pending(handle):
    found = (await handle.describe()).raw_description.pending_activities
    return [each.attempt for each in found if each.activity_type.name == "work"]


async def timed_out(handle):
    async def awaits_retry():
        return await pending(handle) == [2]

    await eventually(awaits_retry)


@delegation
async def remote(saga: Saga, queue: str) -> None:
    await work_elsewhere(queue)


@pytest.mark.parametrize("taken", ["before the check", "after the check", "never"])
async def test_a_time_out_just_before_the_cancel_is_not_missed(fleet, taken):
    client, queue = (await fleet.client()).temporal, f"{fleet.queue}-frozen"

    async def slowly(check):
        if taken == "before the check":
            await take(client, queue)
        found = await check()
        if taken == "after the check":
            await take(client, queue)
        if taken != "never":
            await timed_out(handle)
        return found

    await fleet.serve(remote, interceptors=[Around(names.CHECK_ATTEMPTS, slowly)])
    handle = await fleet.handle(run := await fleet.start(remote, queue))
    await eventually(lambda: pending(handle))
    await asyncio.sleep(TIMEOUT)  # Any sooner, and the run would have no need to check.
    await run.cancel()
    outcome = await run.outcome()
    expected = (True, "attempted") if taken == "never" else (False, "unknown")
    assert (outcome.clean, effects(outcome)["work"]) == expected


@workflow.defn(sandboxed=False)
class Remote:
    @workflow.run
    async def run(self, queue: str) -> None:
        await work_elsewhere(queue)


@delegation
async def above_remote(saga: Saga, queue: str) -> None:
    await workflow.execute_child_workflow(Remote.run, queue)


async def test_a_child_workflow_that_is_cancelled_after_a_time_out_is_not_clean(fleet):
    run = await fleet.start(above_remote, queue := f"{fleet.queue}-frozen")
    await timed_out(await take((await fleet.client()).temporal, queue))
    await run.cancel()
    outcome = await run.outcome()
    assert outcome.clean is False and "an attempt at work" in outcome.children[0].detail


@delegation
async def once(saga: Saga, timeout: float) -> None:
    await saga.step(act, "work", timeout=timeout, retry_policy=AT_ONCE)


@pytest.mark.parametrize("given_up", [True, False])
async def test_a_worker_that_wakes_late_begins_an_attempt_only_if_it_counts(fleet, book, given_up):
    thawed, over = asyncio.Event(), asyncio.Event()

    async def frozen_at_first(attempt):
        if activity.info().attempt > 1:
            return await attempt()
        await (thawed.wait() if given_up else asyncio.sleep(limits.ATTEMPT_SLACK))
        try:
            return await attempt()
        finally:
            over.set()

    await fleet.serve(once, interceptors=[Around("act", frozen_at_first)])
    outcome = await (await fleet.start(once, 1 if given_up else 60)).outcome()
    thawed.set()
    await over.wait()
    assert outcome.clean and book.log == ["+work"]


async def test_a_worker_that_wakes_late_begins_nothing_for_a_run_that_has_closed(fleet, book):
    over = asyncio.Event()

    async def frozen(attempt):
        handle = activity.client().get_workflow_handle(activity.info().workflow_id)
        waking = asyncio.gather(handle.terminate(), asyncio.sleep(limits.ATTEMPT_SLACK + 0.1))
        while not waking.done():
            with contextlib.suppress(asyncio.CancelledError):  # A worker command's.
                await asyncio.wait([waking])
        try:
            return await attempt()
        finally:
            over.set()

    await fleet.serve(once, interceptors=[Around("act", frozen)])
    await fleet.start(once, 60)
    await over.wait()
    assert book.log == []


@activity.defn
async def declined() -> None:
    steps.current.log.append(activity.info().attempt)
    raise NoEffect("the card was declined")


@delegation
async def paying(saga: Saga) -> None:
    await saga.step(declined, timeout=0.1, retry_policy=AT_ONCE)


async def test_a_retry_that_cannot_report_a_time_out_leaves_that_to_the_next(
    fleet, book, monkeypatch
):
    report = attempts._Attempt._report_unseen

    async def cut_off_at_first(self, step):
        if activity.info().attempt == 2:
            raise RPCError("connection reset", RPCStatusCode.UNAVAILABLE, b"")
        await report(self, step)

    async def frozen_at_first(attempt):
        if activity.info().attempt == 1:
            await eventually(lambda: book.log)
        return await attempt()

    monkeypatch.setattr(attempts._Attempt, "_report_unseen", cut_off_at_first)
    await fleet.serve(paying, interceptors=[Around("declined", frozen_at_first)])
    outcome = await (run := await fleet.start(paying)).outcome()
    assert (outcome.clean, effects(outcome)) == (False, {"declined": "unknown"})
    assert not (await run.retry()).clean  # The second's worker cannot speak for the first's.
