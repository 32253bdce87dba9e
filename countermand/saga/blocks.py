"""The workflow that holds a task queue's blocks, and the check that a run makes as it starts."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from temporalio import workflow

from countermand.model import bulk, names
from countermand.model.bulk import Block, RootRun
from countermand.model.messages import CancelRequest
from countermand.saga.state import RunState

_CHANGES = 200

checks: defaultdict[tuple[str, str], list[Callable[[RootRun], bool]]] = defaultdict(list)
"""By namespace and task queue: whether a worker in this process is sure that a run may begin."""


async def check(run: RunState) -> None:
    """Cancel a new root run if it is blocked. One that surely is not adds nothing to history."""
    info, root = workflow.info(), run.feed.root
    # What a worker knows is no part of history until the patch marker puts it there.
    in_doubt = workflow.unsafe.is_replaying() or not any(
        may_begin(root) for may_begin in tuple(checks[info.namespace, info.task_queue])
    )
    if in_doubt and workflow.patched(names.BLOCK_CHECK_PATCH):
        checking = run.follow(run.control(names.CHECK_BLOCKS, root.plain()), lambda _: None)
        await run.until(checking.done)
        if checking.result() is not None:
            run.request(CancelRequest.model_validate(checking.result()))


@workflow.defn(name=names.BLOCKS, sandboxed=False)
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
        blocks = bulk.in_force(map(Block.model_validate, given + self._changes))
        workflow.continue_as_new([block.plain() for block in blocks])
