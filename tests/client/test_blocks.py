"""Blocks hold, whatever is done to the workflow that keeps them."""

import contextlib

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import ResetReapplyExcludeType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.service import RPCError

from countermand import Saga, delegation
from countermand.addons.bulk import blocks
from countermand.addons.bulk.rules import Block, Selector
from countermand.client.rpc import describe, until_closed
from countermand.model import names
from countermand.model.values import Reason
from tests.support.fleet import eventually
from tests.support.retention import expire
from tests.support.steps import do

pytestmark = pytest.mark.heavy


@delegation
async def chore(saga: Saga, name: str) -> None:
    await do(saga, name)


async def change(fleet, principal, reason="abuse"):
    block = Block(selector=Selector(principal=principal), reason=reason and Reason(code=reason))
    await blocks.change((await fleet.client()).temporal, fleet.queue, block)


async def blocked(fleet):
    found = await blocks.BlockReader((await fleet.client()).temporal, fleet.queue).read()
    return {block.selector.principal for block in found}


async def reset_without_signals(temporal, id, task):
    await temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=id),
            workflow_task_finish_event_id=task,
            request_id=id,
            reset_reapply_exclude_types=[ResetReapplyExcludeType.RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL],
        )
    )


@pytest.mark.parametrize(
    "harm",
    [
        "terminate",
        pytest.param("cancel", marks=pytest.mark.rare),
        pytest.param("reset", marks=pytest.mark.rare),
        pytest.param("delete", marks=pytest.mark.rare),
    ],
)
async def test_blocks_outlast_their_workflow_and_later_changes_keep_them(fleet, book, harm):
    temporal = (await fleet.client()).temporal
    holder = temporal.get_workflow_handle(names.blocks_id(fleet.queue))

    async def first_task():
        ends = "workflow_task_completed_event_attributes"
        events = (await holder.fetch_history()).events
        return next((event.event_id for event in events if event.HasField(ends)), None)

    async with fleet.serving(chore):
        await change(fleet, "ann")
        task = await eventually(first_task)
        await change(fleet, "bob")
        if harm == "cancel":
            execution = (await holder.describe()).run_id
            await holder.cancel()
            await until_closed(temporal.get_workflow_handle(holder.id, run_id=execution))
    if harm == "reset":
        await reset_without_signals(temporal, holder.id, task)
    elif harm != "cancel":
        await (holder.terminate() if harm == "terminate" else expire(temporal, holder.id))
    assert await blocked(fleet) == {"ann", "bob"}
    await change(fleet, "cy")
    await change(fleet, "ann", reason=None)
    assert await blocked(fleet) == {"bob", "cy"}

    await holder.terminate()
    await expire(temporal, holder.id)
    await fleet.serve(chore)
    for name in ("ann", "bob", "cy"):
        await (await fleet.start(chore, name, principal=name)).outcome()
    assert book.log == ["+ann"]


async def test_a_worker_copies_blocks_that_have_no_copy_and_starts_their_workflow_again(fleet):
    temporal, id = (await fleet.client()).temporal, names.blocks_id(fleet.queue)
    block = Block(selector=Selector(principal="ann"), reason=Reason(code="abuse"))
    holder = await temporal.start_workflow(  # As 0.2.0 set a block.
        names.BLOCKS,
        [],
        id=id,
        task_queue=names.control_queue(fleet.queue),
        start_signal=names.BLOCK,
        start_signal_args=[block.plain()],
    )
    await holder.terminate()

    async def is_mended():
        with contextlib.suppress(RPCError):
            await temporal.get_schedule_handle(names.blocks_copy_id(fleet.queue)).describe()
            return (await describe(temporal, id)).close_time is None

    async with fleet.serving(chore):
        await eventually(is_mended)
    await expire(temporal, id)
    assert await blocked(fleet) == {"ann"}
