"""The workflow that carries out a bulk cancel, whatever becomes of its caller."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy

from countermand.model import names
from countermand.model.bulk import BulkCancel

_PAUSES = (0, 2, 10, 60)
"""One of Temporal's shards may list its runs after the others, so the list is read again."""


@workflow.defn(name=names.BULK_CANCEL, sandboxed=False)
class BulkCancelWorkflow:
    @workflow.run
    async def run(self, given: dict[str, Any]) -> None:
        order = BulkCancel.model_validate(given)
        order.time = workflow.info().workflow_start_time.timestamp()
        # To select by agent is to read the history of every open run, so it is done less often.
        for pause in _PAUSES[: 3 if order.blocks else 2] if order.selector.agent else _PAUSES:
            if pause:
                await workflow.sleep(pause)
            await workflow.execute_activity(
                names.CANCEL_MATCHING,
                order.plain(),
                summary="cancel the runs that match",
                start_to_close_timeout=timedelta(days=1),
                heartbeat_timeout=timedelta(seconds=10),
                retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
            )
