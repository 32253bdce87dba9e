"""When workers are full, undos go first, and then each principal has a turn."""

import asyncio
import hashlib

import pytest
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

from countermand import Saga, delegation
from countermand.client.rpc import follow_up_id
from countermand.model import names
from countermand.testing import Behaviour
from tests.support.fleet import eventually, shown
from tests.support.steps import act, ask, do, revert

pytestmark = pytest.mark.heavy

BURST = 8


@delegation
async def one_step(saga: Saga, name: str) -> None:
    await do(saga, name)


@delegation
async def by_a_child(saga: Saga, name: str) -> None:
    await saga.delegate(one_step, name)


@delegation
async def waiting(saga: Saga, name: str) -> None:
    await do(saga, name)
    await ask(saga, "task")


async def until_backlog(client, size):
    request = DescribeTaskQueueRequest(
        namespace=client.temporal.namespace,
        task_queue=TaskQueue(name=client.task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
        include_task_queue_status=True,
    )

    async def is_there():
        reply = await client.temporal.workflow_service.describe_task_queue(request)
        return reply.task_queue_status.backlog_count_hint >= size

    await eventually(is_there, 20)


async def test_a_burst_holds_up_neither_another_principal_nor_an_undo(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    await fleet.serve(one_step, by_a_child, waiting, act, revert, max_concurrent_activities=1)
    client = await fleet.client()
    unwanted = await client.start(waiting, "unwanted", principal="busy")
    await eventually(lambda: agent.working)
    book.hold("+first")
    await client.start(one_step, "first", principal="busy")
    await book.reached("+first")
    await asyncio.gather(*(client.start(one_step, f"{n}", principal="busy") for n in range(BURST)))
    await until_backlog(client, BURST)
    await client.start(by_a_child, "other", principal="quiet")
    await unwanted.cancel()
    await until_backlog(client, BURST + 2)
    book.release()
    await eventually(lambda: len(book.log) == BURST + 4)
    assert book.log[:3] == ["+unwanted", "+first", "-unwanted"]
    assert "+other" in book.log[3:5]


async def test_all_that_is_started_for_a_run_has_its_principals_key(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    await fleet.serve(waiting, act, revert)
    client, principal = await fleet.client(), "ü" * 200
    temporal, key = client.temporal, hashlib.sha256(principal.encode()).hexdigest()

    async def priority(id):
        found = (await temporal.get_workflow_handle(id).describe()).raw_info.priority
        return found.priority_key, found.fairness_key

    async def follow_up_of(run):
        execution = (await temporal.get_workflow_handle(run.id).describe()).run_id
        return await follow_up_id(temporal, run.id, execution)

    run = await client.start(waiting, "a", principal=principal, conversation="chat")
    await shown(run, lambda outcome: outcome.artifacts)
    await run.cancel(keep=True)
    await run.outcome()
    resumed = await run.resume()
    await shown(resumed, lambda outcome: outcome.artifacts)
    book.failing.add("-a")
    await resumed.cancel()
    assert not (await resumed.outcome()).clean
    conversation = names.keyed_id(names.CONVERSATION, "waiting", principal, "chat")
    assert {await priority(id) for id in (run.id, resumed.id, conversation)} == {(0, key)}
    assert {await priority(await follow_up_of(each)) for each in (run, resumed)} == {(1, key)}
    history = await temporal.get_workflow_handle(run.id).fetch_history()
    scheduled = (event.activity_task_scheduled_event_attributes for event in history.events)
    stops = [each for each in scheduled if each.activity_type.name == names.STOP]
    assert {each.priority.priority_key for each in stops} == {1}
