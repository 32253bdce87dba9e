"""Changes and reads a task queue's blocks. Neither needs a worker.

They are the input and the signals of one workflow, which puts the changes in order. Anyone may end,
reset or delete that, so a copy is kept in a schedule that never fires, and has no retention.
"""

import contextlib

from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleSpec,
    ScheduleState,
    ScheduleUpdate,
    WorkflowExecutionDescription,
)
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from countermand.addons.bulk import rules as bulk
from countermand.addons.bulk.rules import Block
from countermand.client.rpc import decode, describe, is_gone
from countermand.model import names

_RESET = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW
_NO_SCHEDULES = (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNIMPLEMENTED)


async def change(client: Client, task_queue: str, block: Block) -> None:
    keeper = BlockKeeper(client, task_queue)
    while True:
        before = await keeper.reopen()
        try:
            holder = client.get_workflow_handle(names.blocks_id(task_queue))
            await holder.signal(names.BLOCK, block.plain())
        except RPCError as error:
            if not is_gone(error):
                raise
        else:
            return await keeper.copy(bulk.in_force([*before, block]))


class BlockReader:
    def __init__(self, client: Client, task_queue: str) -> None:
        self._client = client
        self._id = names.blocks_id(task_queue)
        self._copy_id = names.blocks_copy_id(task_queue)
        self._holder: WorkflowExecutionDescription | None = None
        self._version: object = None
        self._was_reset = False
        self._blocks: list[Block] = []
        self._ever_set = False

    async def read(self) -> list[Block]:
        """The history is fetched only if it has changed."""
        holder = self._holder = await describe(self._client, self._id)
        if holder is not None:
            await self._read_history(holder)
        copy = await self._read_copy() if holder is None or self._was_reset else None
        self._ever_set = self._ever_set or holder is not None or copy is not None
        if copy is not None:
            self._blocks = copy
        return self._blocks

    async def _read_history(self, holder: WorkflowExecutionDescription) -> None:
        version = (holder.run_id, holder.raw_info.state_transition_count)
        if version == self._version:
            return
        changes, was_reset = [], False
        handle = self._client.get_workflow_handle(self._id, run_id=holder.run_id)
        async for event in handle.fetch_history_events():
            for payload in event.workflow_execution_started_event_attributes.input.payloads:
                changes += await decode(self._client, self._id, payload)
            for payload in event.workflow_execution_signaled_event_attributes.input.payloads:
                changes.append(await decode(self._client, self._id, payload))
            was_reset |= event.workflow_task_failed_event_attributes.cause == _RESET
        self._blocks = bulk.in_force(map(Block.model_validate, changes))
        self._was_reset = was_reset
        # A signal that comes during a workflow task enters the history only after it.
        is_whole = not holder.raw_description.HasField("pending_workflow_task")
        self._version = version if is_whole else None

    async def _read_copy(self) -> list[Block] | None:
        try:
            copy = await self._client.get_schedule_handle(self._copy_id).describe()
        except RPCError as error:
            if is_gone(error) or error.status in _NO_SCHEDULES:
                return None
            raise
        payload = copy.raw_description.schedule.action.start_workflow.input.payloads[0]
        return [*map(Block.model_validate, await decode(self._client, self._id, payload))]


class BlockKeeper(BlockReader):
    """A reader that also keeps the workflow open, and the copy true."""

    def __init__(self, client: Client, task_queue: str) -> None:
        super().__init__(client, task_queue)
        self._task_queue = names.control_queue(task_queue)
        self._copied: list[Block] | None = None

    async def mend(self) -> None:
        """Act on what was last read."""
        if self._ever_set and not (self._is_sound() and self._blocks == self._copied):
            await self.copy(await self.reopen())

    async def reopen(self) -> list[Block]:
        """Give the blocks, once an open workflow holds them."""
        blocks = await self.read()
        while not self._is_sound():
            if self._holder is not None and self._holder.close_time is None:
                reset = self._client.get_workflow_handle(self._id, run_id=self._holder.run_id)
                try:
                    await reset.terminate("a reset must not lift blocks; use `countermand unblock`")
                except RPCError as error:
                    if not is_gone(error):
                        raise
            with contextlib.suppress(WorkflowAlreadyStartedError):
                await self._client.start_workflow(
                    names.BLOCKS, _plain(blocks), id=self._id, task_queue=self._task_queue
                )
            blocks = await self.read()
        return blocks

    async def copy(self, blocks: list[Block]) -> None:
        action = ScheduleActionStartWorkflow(
            names.BLOCKS, _plain(blocks), id=self._id, task_queue=self._task_queue
        )
        state = ScheduleState(note="A copy of Countermand's blocks. It never fires.", paused=True)
        schedule = Schedule(action, ScheduleSpec(), state=state)
        try:
            if await self._read_copy() != blocks:
                await self._client.create_schedule(self._copy_id, schedule)
        except ScheduleAlreadyRunningError:
            handle = self._client.get_schedule_handle(self._copy_id)
            await handle.update(lambda _: ScheduleUpdate(schedule))
        except RPCError as error:
            if error.status not in _NO_SCHEDULES:
                raise
        self._copied = blocks

    def _is_sound(self) -> bool:
        return self._holder is not None and self._holder.close_time is None and not self._was_reset


def _plain(blocks: list[Block]) -> list[object]:
    return [block.plain() for block in blocks]
