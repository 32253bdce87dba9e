"""Finds the follow-ups of a run's id, though Temporal may no longer have the runs themselves.

A follow-up's id ends with its run's execution, which nobody knows once the run is past retention,
and Temporal's listing is too slow and too scarce to ask at every `show`. So a run's id that has a
follow-up also has an index: a workflow that no worker runs, with a signal named for each follow-up.
"""

import contextlib

from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.service import RPCError

from countermand.client.queries import can_match, quoted
from countermand.client.rpc import describe, follow_up_id, in_parallel, is_gone
from countermand.model import names
from countermand.settings import visibility_reads


def execution_of(follow_up: str) -> str:
    """That of the run which it follows."""
    return follow_up.rpartition("/")[2]


def _index_of(follow_up: str) -> str:
    run = follow_up.rpartition("/")[0].removeprefix(f"{names.FOLLOW_UP}/")
    return names.follow_up_index_id(run)


async def after(client: Client, run: str, execution: str) -> list[WorkflowExecutionDescription]:
    """The follow-up of this execution, then that follow-up's, and so on."""
    found: list[WorkflowExecutionDescription] = []
    while latest := await describe(client, await follow_up_id(client, run, execution)):
        found.append(latest)
        if latest.status != WorkflowExecutionStatus.COMPLETED:
            break
        execution = latest.run_id
    return found


async def indexed(client: Client, run: str) -> list[str]:
    """The ids of the open follow-ups of this id, and perhaps of some that have closed."""
    return await _read(client, names.follow_up_index_id(run))


async def listed(client: Client, run: str) -> list[str]:
    """The same, with all that Temporal lists: closed ones, and those that no sweep has indexed."""
    prefixes = (names.follow_up_id(run, ""), names.long_follow_up_id(run, ""))
    narrowed = " OR ".join(f"WorkflowId STARTS_WITH {quoted(each)}" for each in prefixes)
    query = narrowed if can_match(run) else f"WorkflowType = '{names.FOLLOW_UP}'"
    ids = [each.id async for each in visibility_reads.workflows(client, query)]
    own = [id for id in ids if id.removesuffix(execution_of(id)) in prefixes]
    return list(dict.fromkeys([*await indexed(client, run), *own]))


async def _read(client: Client, index: str) -> list[str]:
    try:
        history = await client.get_workflow_handle(index).fetch_history()
    except RPCError as error:
        if is_gone(error):
            return []
        raise
    signals = (event.workflow_execution_signaled_event_attributes for event in history.events)
    return list(dict.fromkeys(each.signal_name for each in signals if each.signal_name))


async def add(client: Client, follow_up: str, task_queue: str) -> None:
    """Put a follow-up in the index of its run's id. It is safe to repeat."""
    id = _index_of(follow_up)
    index = await describe(client, id)
    if index is None or index.close_time is not None or follow_up not in await _read(client, id):
        await client.start_workflow(
            names.FOLLOW_UP_INDEX,
            id=id,
            task_queue=names.follow_up_index_queue(task_queue),
            start_signal=follow_up,
        )


async def tidy(client: Client, task_queue: str) -> None:
    """Index each open follow-up that is in no open index, and close each index that is done."""
    query = (
        f"ExecutionStatus = 'Running' AND ((WorkflowType = '{names.FOLLOW_UP}' "
        f"AND TaskQueue = {quoted(task_queue)}) "
        f"OR TaskQueue = {quoted(names.follow_up_index_queue(task_queue))})"
    )
    found = [each async for each in visibility_reads.workflows(client, query)]
    follow_ups = [each.id for each in found if each.workflow_type == names.FOLLOW_UP]
    indexes = {each.id for each in found if each.workflow_type == names.FOLLOW_UP_INDEX}

    async def close_if_done(index: str) -> None:
        for id in await _read(client, index):
            follow_up = await describe(client, id)
            if follow_up is not None and follow_up.status != WorkflowExecutionStatus.COMPLETED:
                return
        with contextlib.suppress(RPCError):
            await client.get_workflow_handle(index).terminate("its runs are clean")

    await in_parallel(close_if_done, indexes - set(map(_index_of, follow_ups)))
    # A closed index is still read, so the next sweep has time to mend a race with this one.
    missing = [id for id in follow_ups if _index_of(id) not in indexes]
    await in_parallel(lambda id: add(client, id, task_queue), missing)
