"""Hand-written Temporal: heartbeating activities that follow the agents, and child workflows.

`python -m dev.benchmarks.rivals.temporal QUEUE default|tuned|commands` is its worker. Only with
`commands` does it take worker commands. Their delivery is best effort, so it still heartbeats, but
at the default pace: every 8 s.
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
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

with workflow.unsafe.imports_passed_through():
    from dev.benchmarks.rivals import a2a
    from dev.benchmarks.shapes import Node

_TUNED = sys.argv[-1] == "tuned" if __name__ == "__main__" else False


@activity.defn
async def call_agents(count: int) -> None:
    # The ids go in the heartbeat, where the workflow can find them if this worker dies.
    known: list[str] = []

    async def follow() -> None:
        async for task_id in a2a.stream():
            known.append(task_id)
            activity.heartbeat(*known)

    following = asyncio.gather(*(follow() for _ in range(count)))
    try:
        while not (await asyncio.wait([following], timeout=0.1 if _TUNED else 1))[0]:
            activity.heartbeat(*known)
        following.result()
    except asyncio.CancelledError:
        if not activity.is_worker_shutdown():
            await a2a.cancel_all(known)
        raise
    finally:
        following.cancel()
        await asyncio.gather(following, return_exceptions=True)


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


async def _delegate(count: int) -> None:
    call = workflow.start_activity(
        call_agents,
        count,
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
    async def run(self, tree: Node, batched: bool) -> None:
        """`batched` gives all of a workflow's agents one activity, instead of one each."""
        counts = [tree["agents"]] if batched else [1] * tree["agents"]
        work = [_delegate(count) for count in counts if count]
        work += [
            workflow.execute_child_workflow(Fan.run, args=[child, batched])
            for child in tree["children"]
        ]
        for result in await asyncio.gather(*work, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result


async def main() -> None:
    queue, tuning = sys.argv[1:]
    options = {
        "default": {},
        "tuned": {"max_heartbeat_throttle_interval": timedelta(milliseconds=100)},
        # As many as Countermand's worker has.
        "commands": {"workflow_task_poller_behavior": PollerBehaviorSimpleMaximum(20)},
    }[tuning]
    # A worker that does not report itself to the server is sent no commands.
    unreported = {} if tuning == "commands" else {"worker_heartbeat_interval": None}
    runtime = Runtime(telemetry=TelemetryConfig(), **unreported)
    async with Worker(
        await Client.connect(os.environ["TEMPORAL_ADDRESS"], runtime=runtime),
        task_queue=queue,
        workflows=[Fan],
        activities=[call_agents, cancel_task],
        max_concurrent_activities=2000,
        **options,
    ):
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
