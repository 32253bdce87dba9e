"""A query leaves no trace in a run's history, whatever events it comes with."""

import asyncio

import pytest
from temporalio import workflow
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api
from temporalio.worker import Replayer

from tests.support.fleet import eventually

lives = []


@workflow.defn(sandboxed=False)
class Batches:
    """Like a run, it writes its memo once for all that has come together."""

    def __init__(self):
        self.news, self.told = [], 0
        lives.append(workflow.info().workflow_id)

    @workflow.run
    async def run(self) -> None:
        while "last" not in self.news:
            await workflow.wait_condition(lambda: len(self.news) > self.told)
            self.told = len(self.news)
            workflow.upsert_memo({"news": self.news})

    @workflow.signal
    def tell(self, news: str) -> None:
        self.news.append(news)

    @workflow.query
    def look(self) -> list[str]:
        return self.news


async def start(fleet):
    client = (await fleet.client()).temporal
    return client, await client.start_workflow(Batches.run, id=fleet.queue, task_queue=fleet.queue)


@pytest.mark.heavy
async def test_a_query_that_comes_with_a_task_which_then_fails_leaves_no_command(fleet):
    """The test plays a worker that has the workflow cached, and takes work that it never does."""
    client, handle = await start(fleet)
    service, within = client.workflow_service, {"namespace": client.namespace}
    own = TaskQueue(name=f"{fleet.queue}-own", kind="TASK_QUEUE_KIND_STICKY")

    def poll(queue):
        request = api.PollWorkflowTaskQueueRequest(task_queue=queue, identity="test", **within)
        return asyncio.create_task(service.poll_workflow_task_queue(request))

    async def is_polling():
        request = api.DescribeTaskQueueRequest(task_queue=own, **within)
        return (await service.describe_task_queue(request)).pollers

    first = await poll(TaskQueue(name=fleet.queue))
    sticky = {"worker_task_queue": own, "schedule_to_start_timeout": {"seconds": 5}}
    await service.respond_workflow_task_completed(
        api.RespondWorkflowTaskCompletedRequest(
            task_token=first.task_token, sticky_attributes=sticky, **within
        )
    )
    taking = poll(own)
    await eventually(is_polling)
    asking = asyncio.create_task(handle.query(Batches.look))
    assert (await taking).HasField("query")
    await handle.signal(Batches.tell, "first")
    task = await poll(own)
    await fleet.serve(workflows=[Batches])
    assert await asking == ["first"]
    await handle.signal(Batches.tell, "last")
    await service.respond_workflow_task_failed(
        api.RespondWorkflowTaskFailedRequest(task_token=task.task_token, **within)
    )
    await handle.result()
    await Replayer(workflows=[Batches]).replay_workflow(await handle.fetch_history())


async def test_an_ordinary_query_leaves_its_workflow_in_the_cache(fleet):
    await fleet.serve(workflows=[Batches])
    _, handle = await start(fleet)
    for news in ("first", "second"):
        await handle.signal(Batches.tell, news)
        await handle.query(Batches.look)
        await handle.query(Batches.look)
    await handle.signal(Batches.tell, "last")
    await handle.result()
    assert lives.count(handle.id) == 1
