"""Hand-written Temporal: a heartbeating activity for each agent, and child workflows.

`python -m dev.benchmarks.rivals.temporal QUEUE default|tuned` is its worker.
"""

import asyncio
import os
import sys
from collections.abc import Callable
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, TimeoutError
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from dev.benchmarks.rivals import a2a
    from dev.benchmarks.shapes import Node

_TUNED = sys.argv[-1] == "tuned" if __name__ == "__main__" else False


@activity.defn
async def call_agent() -> None:
    # The id goes in the heartbeat, where the workflow can find it if this worker dies.
    known: list[str] = []

    async def follow() -> None:
        async for task_id in a2a.stream():
            known.append(task_id)
            activity.heartbeat(*known)

    following = asyncio.create_task(follow())
    try:
        while not (await asyncio.wait([following], timeout=0.1 if _TUNED else 1))[0]:
            activity.heartbeat(*known)
        following.result()
    except asyncio.CancelledError:
        if known and not activity.is_worker_shutdown():
            await a2a.cancel(known[0])
        raise
    finally:
        following.cancel()


@activity.defn
async def cancel_task(task_id: str) -> None:
    await a2a.cancel(task_id)


async def _outlast(work: asyncio.Future[None], on_cancel: Callable[[], object]) -> None:
    """Wait for `work` to end. Awaiting it would lose its error to a cancel in the same task."""
    while not work.done():
        try:
            await workflow.wait_condition(work.done)
        except asyncio.CancelledError:
            await workflow.wait_condition(lambda: True)  # Lets it take in an end that has come.
            on_cancel()


async def _delegate() -> None:
    call = workflow.start_activity(
        call_agent,
        start_to_close_timeout=timedelta(hours=1),
        heartbeat_timeout=timedelta(seconds=10),
        # One that is cancelled while it waits to be retried would never tell its agent.
        retry_policy=RetryPolicy(maximum_attempts=1),
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )
    await _outlast(call, call.cancel)
    error = call.exception()
    if isinstance(error, ActivityError) and isinstance(error.cause, TimeoutError):
        for task_id in error.cause.last_heartbeat_details:
            telling = workflow.start_activity(
                cancel_task, task_id, start_to_close_timeout=timedelta(seconds=10)
            )
            await _outlast(telling, lambda: None)
    call.result()


@workflow.defn
class Fan:
    @workflow.run
    async def run(self, tree: Node) -> None:
        work = [_delegate() for _ in range(tree["agents"])]
        work += [workflow.execute_child_workflow(Fan.run, child) for child in tree["children"]]
        for result in await asyncio.gather(*work, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result


async def main() -> None:
    throttle = {"max_heartbeat_throttle_interval": timedelta(milliseconds=100)} if _TUNED else {}
    async with Worker(
        await Client.connect(os.environ["TEMPORAL_ADDRESS"]),
        task_queue=sys.argv[1],
        workflows=[Fan],
        activities=[call_agent, cancel_task],
        max_concurrent_activities=2000,
        **throttle,
    ):
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
