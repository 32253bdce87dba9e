"""Changes and reads a task queue's blocks. Neither needs a worker."""

from temporalio.client import Client

from countermand.client.rpc import decode, describe
from countermand.model import bulk, names
from countermand.model.bulk import Block


async def change(client: Client, task_queue: str, block: Block) -> None:
    await client.start_workflow(
        names.BLOCKS,
        [],
        id=names.blocks_id(task_queue),
        task_queue=names.control_queue(task_queue),
        start_signal=names.BLOCK,
        start_signal_args=[block.plain()],
    )


class BlockReader:
    def __init__(self, client: Client, task_queue: str) -> None:
        self._client = client
        self._id = names.blocks_id(task_queue)
        self._version: object = None
        self._blocks: list[Block] = []

    async def read(self) -> list[Block]:
        """The history is fetched only if it has changed."""
        holder = await describe(self._client, self._id)
        if holder is None or holder.close_time is not None:
            return []
        version = (holder.run_id, holder.raw_info.state_transition_count)
        if version != self._version:
            changes = []
            handle = self._client.get_workflow_handle(self._id, run_id=holder.run_id)
            async for event in handle.fetch_history_events():
                for payload in event.workflow_execution_started_event_attributes.input.payloads:
                    changes += await decode(self._client, self._id, payload)
                for payload in event.workflow_execution_signaled_event_attributes.input.payloads:
                    changes.append(await decode(self._client, self._id, payload))
            self._blocks = bulk.in_force(map(Block.model_validate, changes))
            # A signal that comes during a workflow task enters the history only after it.
            is_whole = not holder.raw_description.HasField("pending_workflow_task")
            self._version = version if is_whole else None
        return self._blocks
