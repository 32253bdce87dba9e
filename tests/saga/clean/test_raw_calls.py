"""What a delegation starts with Temporal's own calls is stopped, awaited and listed."""

import asyncio
import contextlib
from datetime import timedelta

import nexusrpc.handler
import pytest
from temporalio import activity, nexus, workflow
from temporalio.api.nexus.v1 import EndpointSpec, EndpointTarget
from temporalio.api.operatorservice.v1 import CreateNexusEndpointRequest
from temporalio.client import WorkflowExecutionStatus
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from countermand import Saga, delegation
from tests.support import steps
from tests.support.fleet import effects, eventually, shown, stops
from tests.support.steps import act, do

MINUTE = {"start_to_close_timeout": timedelta(minutes=1)}
TYPES = workflow.ActivityCancellationType


async def canceling(run):
    await run.cancel()
    await shown(run, lambda outcome: outcome.state != "working")


@delegation
async def raw(saga: Saga, kind: str) -> None:
    await do(saga, "card")
    await workflow.execute_activity(act, "raw", cancellation_type=TYPES[kind], **MINUTE)
    await workflow.execute_activity(act, "next", **MINUTE)


@pytest.mark.parametrize("kind", [each.name for each in TYPES])
async def test_an_activity_is_awaited_whatever_its_cancellation_type(fleet, book, kind):
    book.hold("+raw")
    run = await fleet.start(raw, kind)
    await book.reached("+raw")
    await canceling(run)
    assert effects(await run.show()) == {"card": "undo-due", "act": "running"}
    book.release()
    outcome = await run.outcome()
    assert book.log == ["+card", "+raw", "-card"]
    assert outcome.clean and effects(outcome) == {"card": "undone", "act": "kept"}


async def test_a_run_with_an_activity_in_flight_can_leave_its_workers_memory(fleet, book, caplog):
    await fleet.serve(raw, max_cached_workflows=0)
    assert (await (await fleet.start(raw, "TRY_CANCEL")).outcome()).clean
    assert "cannot be freed" not in caplog.text


async def test_an_activity_that_outlasts_the_grace_is_unknown(fleet, book):
    book.hold("+raw")
    run = await fleet.start(raw, "TRY_CANCEL", grace=0)
    await book.reached("+raw")
    await run.cancel()
    outcome = await run.outcome()
    assert "+raw" not in book.log
    assert (outcome.clean, effects(outcome)["act"]) == (False, "unknown")


@activity.defn
async def beat(name: str) -> None:
    steps.current.begun.append(name)
    try:
        while True:
            activity.heartbeat()
            await asyncio.sleep(0.05)
    finally:
        steps.current.log.append(f"{name} ended")


@delegation
async def tidy(saga: Saga) -> None:
    try:
        await workflow.execute_activity(beat, "beat", **MINUTE)
    except ActivityError:
        await workflow.execute_activity(act, "clean-up", **MINUTE)
        raise


async def test_an_activity_is_cancelled_and_one_started_after_the_cancel_is_clean_up(fleet, book):
    run = await fleet.start(tidy)
    await book.reached("beat")
    await run.cancel()
    outcome = await run.outcome()
    assert sorted(book.log) == ["+clean-up", "beat ended"]
    assert (outcome.state, outcome.clean) == ("canceled", True)
    assert effects(outcome) == {"beat": "attempted", "act": "kept"}


@delegation
async def forgetful(saga: Saga, how: str) -> None:
    if how == "handle":
        workflow.start_activity(beat, "beat", **MINUTE)
    elif how == "task":
        asyncio.create_task(workflow.execute_activity(beat, "beat", **MINUTE))  # noqa: RUF006
    else:
        with contextlib.suppress(TimeoutError, ActivityError):
            await asyncio.wait_for(workflow.execute_activity(beat, "beat", **MINUTE), 0.3)
    await saga.ask("Return?")


@pytest.mark.parametrize("how", ["handle", "task", "wait_for"])
async def test_an_activity_that_nothing_awaits_ends_before_its_run_completes(fleet, book, how):
    run = await fleet.start(forgetful, how)
    await book.reached("beat")
    await shown(run, lambda outcome: outcome.questions)
    await run.answer("yes")
    outcome = await run.outcome()
    assert book.log == ["beat ended"]
    assert (outcome.state, outcome.clean) == ("completed", True)


@delegation
async def local(saga: Saga) -> None:
    await workflow.execute_local_activity(act, "first", **MINUTE)
    await workflow.execute_local_activity(beat, "beat", **MINUTE)


async def test_a_local_activity_is_listed_and_ended(fleet, book):
    run = await fleet.start(local)
    await book.reached("beat")
    await run.cancel()
    outcome = await run.outcome()
    assert book.log == ["+first", "beat ended"]
    assert outcome.clean and effects(outcome) == {"act": "kept", "beat": "attempted"}


@workflow.defn(sandboxed=False)
class Plain:
    @workflow.run
    async def run(self, name: str) -> None:
        try:
            await workflow.execute_activity(act, name, **MINUTE)
            await workflow.wait_condition(lambda: False)
        except (ActivityError, asyncio.CancelledError):
            await workflow.execute_activity(act, f"{name}-tidied", **MINUTE)
            raise


@delegation
async def parent(saga: Saga, policy: str) -> None:
    await do(saga, "card")
    await workflow.execute_child_workflow(
        Plain.run,
        "child",
        id=f"{workflow.info().workflow_id}-child",
        parent_close_policy=workflow.ParentClosePolicy[policy],
        cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
    )


async def start_parent(fleet, book, policy, **options):
    await fleet.serve(parent)  # It finds the plain workflow in this module.
    run = await fleet.start(parent, policy, **options)
    await eventually(lambda: "+child" in book.log)
    return run, (await fleet.client()).temporal.get_workflow_handle(f"{run.id}-child")


async def test_a_child_workflow_is_cancelled_and_awaited_before_the_undos(fleet, book):
    run, _ = await start_parent(fleet, book, "TERMINATE")
    await run.cancel()
    outcome = await run.outcome()
    assert book.log == ["+card", "+child", "+child-tidied", "-card"]
    assert outcome.clean and stops(outcome) == {"Plain": "confirmed"}
    assert outcome.children[0].kind == "workflow"


async def test_an_abandoned_child_workflow_is_detached(fleet, book):
    run, child = await start_parent(fleet, book, "ABANDON")
    await run.cancel()
    outcome = await run.outcome()
    assert outcome.clean and stops(outcome) == {"Plain": "detached"}
    assert (await child.describe()).status == WorkflowExecutionStatus.RUNNING
    await child.terminate()


async def test_a_child_workflow_past_the_grace_is_unconfirmed_until_it_ends(fleet, book):
    book.hold("+child-tidied")
    run, _ = await start_parent(fleet, book, "REQUEST_CANCEL", grace=0)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, stops(outcome)) == (False, {"Plain": "unconfirmed"})
    book.release()
    await shown(run, lambda outcome: outcome.clean)
    assert "+child-tidied" in book.log


async def test_a_child_workflow_that_was_terminated_is_not_clean(fleet, book):
    run, child = await start_parent(fleet, book, "TERMINATE")
    await child.terminate()
    outcome = await run.outcome()
    assert "+child-tidied" not in book.log
    assert outcome.clean is False and "terminated" in outcome.children[0].detail


@activity.defn
async def slow_at_first() -> None:
    if activity.info().attempt == 1:
        await steps.current.write("+late")


@workflow.defn(sandboxed=False)
class Impatient:
    @workflow.run
    async def run(self, attempts: int) -> None:
        with contextlib.suppress(ActivityError):
            await workflow.execute_activity(
                slow_at_first,
                start_to_close_timeout=timedelta(seconds=1),
                retry_policy=RetryPolicy(timedelta(milliseconds=1), maximum_attempts=attempts),
            )


@delegation
async def above_impatient(saga: Saga, attempts: int) -> None:
    await workflow.execute_child_workflow(Impatient.run, attempts)


@pytest.mark.parametrize("attempts", [1, 2])
async def test_a_child_workflow_that_gave_an_attempt_up_is_not_clean(fleet, book, attempts):
    book.hold("+late")
    await fleet.serve(above_impatient)
    outcome = await (await fleet.start(above_impatient, attempts)).outcome()
    assert (outcome.state, outcome.clean) == ("completed", False)
    assert "slow_at_first was not seen to end" in outcome.children[0].detail


@delegation
async def stuck(saga: Saga) -> None:
    await do(saga, "stuck", undo_attempts=1)
    await saga.ask("Go on?")


@delegation
async def raw_parent(saga: Saga) -> None:
    await workflow.execute_child_workflow("stuck")


async def test_a_delegation_started_as_a_plain_child_passes_its_uncleanness_up(fleet, book):
    book.failing.add("-stuck")
    await fleet.serve(raw_parent, stuck)
    run = await fleet.start(raw_parent)
    await eventually(lambda: book.log)
    await run.cancel()
    assert (await run.outcome()).clean is False and book.standing == {"stuck"}


@nexusrpc.handler.service_handler(name="desk")
class Desk:
    @nexus.workflow_run_operation
    async def hold(
        self, context: nexus.WorkflowRunOperationContext, name: str
    ) -> nexus.WorkflowHandle[None]:
        return await context.start_workflow(Plain.run, name, id=context.request_id)


@delegation
async def caller(saga: Saga) -> None:
    await do(saga, "card")
    desk = workflow.create_nexus_client(service="desk", endpoint=workflow.info().task_queue)
    abandon = workflow.NexusOperationCancellationType.ABANDON
    await desk.execute_operation("hold", "remote", cancellation_type=abandon)


async def test_a_nexus_operation_is_cancelled_and_awaited_before_the_undos(fleet, book):
    temporal = (await fleet.client()).temporal
    target = EndpointTarget.Worker(namespace=temporal.namespace, task_queue=fleet.queue)
    spec = EndpointSpec(name=fleet.queue, target=EndpointTarget(worker=target))
    await temporal.operator_service.create_nexus_endpoint(CreateNexusEndpointRequest(spec=spec))
    await fleet.serve(caller, workflows=[Plain], nexus_service_handlers=[Desk()])
    run = await fleet.start(caller)
    await eventually(lambda: "+remote" in book.log)
    await run.cancel()
    outcome = await run.outcome()
    assert book.log == ["+card", "+remote", "+remote-tidied", "-card"]
    assert outcome.clean and list(effects(outcome)) == ["card", "hold"]


@delegation
async def restless(saga: Saga) -> None:
    await do(saga, "card")
    workflow.continue_as_new()


async def test_continuing_as_new_would_drop_the_ledger_so_it_fails_and_unwinds(fleet, book):
    outcome = await (await fleet.start(restless)).outcome()
    assert book.log == ["+card", "-card"]
    assert (outcome.state, outcome.clean) == ("failed", True)
