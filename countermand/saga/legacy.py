"""Where the history of an earlier version needs a workflow to do as that version did."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, TimeoutError

from countermand.model import names
from countermand.saga import patches
from countermand.saga.scheduler import Scheduler
from countermand.saga.versioning import service_workflow


def derived_id(fitted: str, long: str) -> str:
    """0.1.0 did not shorten the ids that it built."""
    return fitted if fitted == long or patches.is_on(names.SHORT_IDS_PATCH) else long


def follow_up_id(run: str, execution: str) -> str:
    return derived_id(names.follow_up_id(run, execution), names.long_follow_up_id(run, execution))


class Tips:
    """Under 0.1.0, watchers told the root of its descendants' tasks, and it told their agents."""

    def __init__(self) -> None:
        self._via: dict[str, str] = {}
        """For each such task, the key of the root's child that it is below."""

    def take(self, tips: dict[str, Any]) -> None:
        self._via |= {call["key"]: tips["via"] for call in tips.get("live", ())}
        for key in tips.get("ended", ()):
            self._via.pop(key, None)

    def tell(self, scheduler: Scheduler) -> int:
        """Replays the commands with which it did so."""
        entries = scheduler.ledger.entries
        any_live = any(via in entries and entries[via].live for via in self._via.values())
        if any_live and not patches.is_on(names.FEED_PATCH):
            workflow.upsert_memo({names.TOLD: {}})
            scheduler.activity(
                names.TELL, lambda _: None, start_to_close_timeout=timedelta(seconds=1)
            )
        return 0


@service_workflow(names.LIVENESS, sandboxed=False)
class Liveness:
    """A worker of 0.2.0 listed its watches in one heartbeat to this. Nothing starts it now."""

    @workflow.run
    async def run(self, worker_queue: str) -> None:
        try:
            await workflow.execute_activity(
                names.LIST_WATCHES,
                task_queue=worker_queue,
                schedule_to_close_timeout=timedelta(seconds=1),
            )
        except ActivityError as error:
            if isinstance(error.cause, TimeoutError) and error.cause.last_heartbeat_details:
                await workflow.execute_activity(
                    names.END_WATCHES,
                    error.cause.last_heartbeat_details[0],
                    start_to_close_timeout=timedelta(minutes=10),
                    heartbeat_timeout=timedelta(seconds=10),
                    retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=5)),
                )
