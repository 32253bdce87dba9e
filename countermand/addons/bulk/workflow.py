"""The workflows that carry out a bulk cancel and hold the blocks, and a run's check of those."""

from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy

from countermand.addons.bulk.rules import Block, BulkCancel, in_force
from countermand.model import names
from countermand.model.lineage import RootRun
from countermand.model.messages import CancelRequest
from countermand.saga.run import RunHooks
from countermand.saga.versioning import service_workflow

_PAUSES = (0, 2, 10, 60)
"""One of Temporal's shards may list its runs after the others, so the list is read again."""

_CHANGES = 200

checks: defaultdict[tuple[str, str], list[Callable[[RootRun], bool]]] = defaultdict(list)
"""By namespace and task queue: whether a worker in this process is sure that a run may begin."""


@service_workflow(names.BULK_CANCEL, sandboxed=False)
class BulkCancelWorkflow:
    """It goes on, whatever becomes of its caller."""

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


class BlockCheck(RunHooks):
    async def before_code(self) -> None:
        """Cancel a new root run that is blocked. One that surely is not adds nothing to history."""
        if self.run.link is not None:
            return
        info, scheduler, root = workflow.info(), self.run.scheduler, self.run.above.root
        # What a worker knows is no part of history until the patch marker puts it there.
        in_doubt = workflow.unsafe.is_replaying() or not any(
            may_begin(root) for may_begin in tuple(checks[info.namespace, info.task_queue])
        )
        if in_doubt and workflow.patched(names.BLOCK_CHECK_PATCH):
            check = scheduler.control(names.CHECK_BLOCKS, root.plain())
            checking = scheduler.follow(check, lambda _: None)
            await scheduler.until(checking.done)
            if checking.result() is not None:
                request = CancelRequest.model_validate(checking.result())
                # A block forbids new work, and says nothing of what an earlier run has kept.
                request.keep = self.run.root.resumed_from is not None
                self.run.request(request)


@service_workflow(names.BLOCKS, sandboxed=False)
class Blocks:
    """Readers take the blocks from its input and its signals. It only keeps its history short."""

    def __init__(self) -> None:
        self._changes: list[dict[str, Any]] = []

    @workflow.signal(name=names.BLOCK)
    def block(self, change: dict[str, Any]) -> None:
        self._changes.append(change)

    @workflow.run
    async def run(self, given: list[dict[str, Any]]) -> None:
        await workflow.wait_condition(lambda: len(self._changes) >= _CHANGES)
        blocks = in_force(map(Block.model_validate, given + self._changes))
        workflow.continue_as_new([block.plain() for block in blocks])
