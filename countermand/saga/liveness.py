"""The workflow that notices a worker's death, on behalf of all the runs that wait on it."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, TimeoutError

from countermand.model import names

SILENCE = timedelta(seconds=18)


@workflow.defn(name=names.LIVENESS, sandboxed=False)
class Liveness:
    @workflow.run
    async def run(self, worker_queue: str) -> None:
        try:
            await workflow.execute_activity(
                names.LIST_LEASES,
                task_queue=worker_queue,
                schedule_to_start_timeout=SILENCE,
                start_to_close_timeout=timedelta(days=3650),
                heartbeat_timeout=SILENCE,
                retry_policy=RetryPolicy(maximum_attempts=1),
            )
        except ActivityError as error:
            if isinstance(error.cause, TimeoutError) and error.cause.last_heartbeat_details:
                await workflow.execute_activity(
                    names.END_LEASES,
                    error.cause.last_heartbeat_details[0],
                    start_to_close_timeout=timedelta(minutes=10),
                    heartbeat_timeout=timedelta(seconds=10),
                    retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=5)),
                )
