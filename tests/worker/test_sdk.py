"""Each private part of Temporal's SDK that we rely on still does what we rely on it for.

These use a plain worker, so that a failure names the piece of a `_sdk.py` to mend.
"""

import asyncio
import contextlib
import threading
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy, VersioningBehavior
from temporalio.converter import ExternalStorage
from temporalio.exceptions import CancelledError
from temporalio.worker import (
    ActivityInboundInterceptor,
    Interceptor,
    UnsandboxedWorkflowRunner,
    Worker,
)
from temporalio.worker._command_aware_visitor import CommandAwarePayloadVisitor
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from countermand.saga._sdk import Activations, activity_name
from countermand.settings import store
from countermand.settings.converter import with_converter
from countermand.worker import _sdk
from tests.support.fleet import eventually, reset

RUNNERS = pytest.mark.parametrize("runner", [SandboxedWorkflowRunner, UnsandboxedWorkflowRunner])
TASK_END = "workflow_task_completed_event_attributes"
HOUR = timedelta(hours=1)
seen = []


@activity.defn(name="spin")
def spins() -> None:
    seen.append("began")
    try:
        while True:
            activity.wait_for_cancelled_sync(0.01)
    except CancelledError:
        seen.append(activity.cancellation_details().cancel_requested)


@activity.defn
async def beats() -> None:
    try:
        while True:
            activity.heartbeat()
            seen.append(activity.cancellation_details())
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        seen.append(activity.cancellation_details().cancel_requested)
        raise


@workflow.defn(name="countermand.probe")
class Probe:
    """It waits for a signal, and then does what its argument says."""

    def __init__(self):
        self.signals = 0
        self.ahead = None

    @workflow.signal
    def go(self) -> None:
        self.signals += 1
        if self.ahead:
            seen.append((self.ahead.cancel, self.ahead.random_seed()))

    @workflow.run
    async def run(self, what: str) -> str:
        if what == "reads ahead":
            self.ahead = Activations(lambda writes: None)
            await asyncio.sleep(0.001)  # A reset to the first task would come ahead of that.
        await workflow.wait_condition(lambda: self.signals)
        if what == "fails":
            raise RuntimeError("a bug")
        if what == "blocks":
            threading.Event().wait(1)  # Less than the SDK's own limit.
        if what == "spins":
            once = RetryPolicy(maximum_attempts=1)
            await workflow.execute_activity(spins, start_to_close_timeout=HOUR, retry_policy=once)
        if what == "beats":
            waits = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
            await workflow.execute_activity(
                beats, start_to_close_timeout=HOUR, cancellation_type=waits
            )
        if what == "checks types":
            date = __import__("datetime").date
            day = date(2020, 1, 1)
            checks = isinstance(day, date), issubclass(date, date), isinstance(what, date)
            return f"{type(date).__name__} {checks}"
        while what == "swallows":
            with contextlib.suppress(BaseException):
                await asyncio.sleep(3600)
        seen.append(workflow.random_seed())
        return what


@pytest.fixture
async def client(temporal):
    seen.clear()
    return await temporal.connect()


def worker_on(client, queue=None, runner=UnsandboxedWorkflowRunner, **options):
    return Worker(
        client,
        task_queue=queue or uuid.uuid4().hex,
        workflows=[Probe],
        workflow_runner=_sdk.our_runner(runner(), [__name__, "countermand"]),
        **options,
    )


async def start(client, worker, what, signal="go"):
    options = {"id": uuid.uuid4().hex, "task_queue": worker.task_queue, "start_signal": signal}
    return await client.start_workflow(Probe.run, what, **options)


@workflow.defn(versioning_behavior=VersioningBehavior.AUTO_UPGRADE, sandboxed=False)
class Upgrading:
    @workflow.run
    async def run(self) -> str:
        return "done"


async def test_a_worker_with_no_version_can_run_a_workflow_that_has_a_behaviour(client):
    worker = Worker(client, task_queue=(id := uuid.uuid4().hex), workflows=[Upgrading])
    _sdk.send_no_versioning_behavior(worker)
    async with worker, asyncio.timeout(30):
        assert await client.execute_workflow(Upgrading.run, id=id, task_queue=id) == "done"


def test_a_definition_gives_its_name():
    class Derived(Probe):
        pass

    assert [_sdk.workflow_name(each) for each in (Probe, Derived)] == ["countermand.probe", None]
    assert [activity_name(each) for each in (spins, print)] == ["spin", None]


async def test_an_activity_in_a_thread_can_be_cancelled_from_its_worker(client):
    cancellers = []

    class Inbound(ActivityInboundInterceptor):
        async def execute_activity(self, input):
            cancellers.append(_sdk.canceller(self.next))
            return await super().execute_activity(input)

    class Cancelling(Interceptor):
        def intercept_activity(self, next):
            return Inbound(next)

    options = {"activities": [spins], "interceptors": [Cancelling()]}
    with ThreadPoolExecutor(1) as threads:
        options |= {"activity_executor": threads, "max_concurrent_activities": 1}
        async with worker_on(client, **options) as worker:
            run = await start(client, worker, "spins")
            await eventually(lambda: seen)
            cancellers[0]()
            await run.result()
    assert seen[:2] == ["began", True]


async def test_a_workflows_cancel_of_an_activity_can_be_held_and_delivered_later(client):
    held = []

    class Inbound(ActivityInboundInterceptor):
        async def execute_activity(self, input):
            _sdk.offer_cancel(self.next, lambda deliver: held.append(deliver) or True)
            return await super().execute_activity(input)

    class Holding(Interceptor):
        def intercept_activity(self, next):
            return Inbound(next)

    options = {"activities": [beats], "interceptors": [Holding()]}
    options["default_heartbeat_throttle_interval"] = timedelta(milliseconds=20)
    async with worker_on(client, **options) as worker:
        run = await start(client, worker, "beats")
        await eventually(lambda: seen)
        await run.cancel()
        await eventually(lambda: held)
        seen.clear()
        await eventually(lambda: seen)
        while_held = set(seen)
        held[0]()
        with pytest.raises(WorkflowFailureError) as ended:
            await run.result()
    assert while_held == {None}
    assert seen[-1] is True and isinstance(ended.value.cause, CancelledError)


async def test_a_failed_task_is_told_of_and_an_ordinary_eviction_is_not(client):
    worker, failed = worker_on(client), []
    _sdk.on_failed_task(worker, lambda *ids: failed.append(ids))
    async with worker:
        await (await start(client, worker, "ends")).result()
        run = await start(client, worker, "fails")
        await eventually(lambda: failed)
        await run.terminate()
    assert set(failed) == {(run.id, (await run.describe()).run_id)}


async def test_the_time_that_is_taken_for_a_deadlock_can_be_set(client):
    worker = worker_on(client)
    _sdk.set_deadlock_time(worker, 0.05)
    async with worker:
        run = await start(client, worker, "blocks")
        async for event in run.fetch_history_events(wait_new_event=True):
            if why := event.workflow_task_failed_event_attributes.failure.message:
                await run.terminate()
                break
    assert "deadlock" in why


async def test_a_replay_can_be_seen_coming(client):
    worker, activations = worker_on(client, max_cached_workflows=0), []

    async def note(activation, proceed):
        activations.append(activation)
        await proceed()

    _sdk.around_activations(worker, note)
    async with worker:
        run = await start(client, worker, "ends", signal=None)
        await eventually(lambda: any(each.is_eviction for each in activations))
        await run.signal("go")
        await run.result()
    first, again = [each for each in activations if each.workflow_id == run.id][:2]
    assert (first.workflow_type, first.execution) == ("countermand.probe", run.result_run_id)
    assert (first.is_replay, again.is_replay, again.history_length) == (False, True, 3)


@RUNNERS
async def test_the_core_takes_noted_answers_in_the_place_of_code_that_was_kept(client, runner):
    worker, answers, repeated = worker_on(client, None, runner, max_cached_workflows=0), [], []
    core, noted = _sdk.Core(worker), _sdk.Answers()

    async def handle(act, proceed):
        if act.is_replay and not noted:
            core.note_answer(act, noted, pytest.fail)
        elif act.is_replay:
            repeated.append(core.is_answered(act, noted, 0))
            return await core.repeat(noted, 0)
        elif noted and not answers:
            answers.append("failed")
            return await core.fail(act, "late")
        elif answers == ["failed"]:
            answers.append("kept")
            return await core.feign_eviction(act)
        return await proceed()

    _sdk.around_activations(worker, handle)
    async with worker:
        run = await start(client, worker, "ends", signal=None)
        async for event in run.fetch_history_events(wait_new_event=True):
            if event.HasField(TASK_END):
                break
        await run.signal("go")
        assert await run.result() == "ends"
    assert (answers, repeated) == (["failed", "kept"], [True])


@RUNNERS
async def test_the_store_is_told_that_a_payload_is_of_our_workflow(client, runner, tmp_path):
    targets = []
    storage = ExternalStorage([store.Folder(tmp_path)], lambda c, _: targets.append(c.target), 1)
    storing = with_converter(client, replace(client.data_converter, external_storage=storage))
    async with worker_on(storing, runner=runner) as worker:
        assert await (await start(client, worker, "ends")).result() == "ends"
    assert targets and all(isinstance(target, store.Marked) for target in targets)


@pytest.mark.parametrize(("size", "walks"), [(10, []), (5000, ["Activation", "Completion"])])
async def test_payloads_are_walked_through_only_if_one_is_or_may_be_stored(
    client, tmp_path, monkeypatch, size, walks
):
    roots, visit = defaultdict(set), CommandAwarePayloadVisitor.visit

    async def noting(self, functions, root):
        roots[root.run_id].add(
            "Completion" if "Completion" in type(root).__name__ else "Activation"
        )
        await visit(self, functions, root)

    monkeypatch.setattr(CommandAwarePayloadVisitor, "visit", noting)
    folder = store.Folder(tmp_path).used_from(store.Namespace("default", client.service_client))
    storage = ExternalStorage([folder], payload_size_threshold=1000)
    storing = with_converter(client, replace(client.data_converter, external_storage=storage))
    async with worker_on(storing) as worker:
        run = await start(storing, worker, "x" * size)
        assert await run.result() == "x" * size
    assert sorted(roots[run.result_run_id]) == walks
    assert max(event.ByteSize() for event in (await run.fetch_history()).events) < 1000


async def test_a_type_check_sees_through_the_sandboxs_proxies(client):
    async with worker_on(client, runner=SandboxedWorkflowRunner) as worker:
        run = await start(client, worker, "checks types")
        assert await run.result() == "_RestrictedProxy (True, True, False)"


@pytest.mark.heavy
@RUNNERS
async def test_a_workflow_that_swallows_its_eviction_lets_its_worker_stop(client, runner, caplog):
    async with worker_on(client, runner=runner, max_cached_workflows=0) as worker:
        run = await start(client, worker, "swallows")
        await eventually(lambda: "its memory cannot be freed" in caplog.text)
    await run.terminate()


async def test_a_signal_sees_the_cancel_and_the_reset_that_came_with_it(client):
    async with worker_on(client) as worker:
        runs = [await start(client, worker, "reads ahead", signal=None) for _ in range(2)]
        for run in runs:
            events = run.fetch_history_events(wait_new_event=True)
            ends = (e async for e in events if e.HasField(TASK_END))
            for _ in range(2):
                await anext(ends)
    cancelled, was_reset = (client.get_workflow_handle(run.id) for run in runs)

    await cancelled.signal("go")
    await cancelled.cancel(reason="why")
    async with worker_on(client, worker.task_queue):
        await eventually(lambda: seen)
        with contextlib.suppress(WorkflowFailureError):
            await cancelled.result()
    assert seen[0][0] == "why"

    seen.clear()
    await was_reset.signal("go")
    await reset(client, was_reset.id, lambda event: event.HasField("timer_fired_event_attributes"))
    async with worker_on(client, worker.task_queue):
        await was_reset.result()
    (_, ahead), *_, afterwards = seen
    assert ahead == afterwards
