"""Gets a cancel to the children of a run that cannot pass it on."""

import contextlib
import time

from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from countermand.addons.feed import client as feed
from countermand.addons.feed.rules import FeedEntry
from countermand.client import repairs
from countermand.client.read_tree import RunTree, read_tree
from countermand.model import names, recovery
from countermand.model.entry import Entry
from countermand.model.errors import UsageError, clip
from countermand.model.messages import CancelRequest, Stops
from countermand.settings.converter import bypassing_store


def may_be_stranded(run: WorkflowExecutionDescription) -> bool:
    """A workflow task that fails is tried again, and from then on the SDK lets it time out."""
    task = run.raw_description.pending_workflow_task
    is_slow = task.HasField("started_time") and time.time() - task.started_time.seconds > 2
    return task.attempt > 1 or is_slow


async def stop_if_stranded(
    client: Client, run: str, execution: str, recorded: CancelRequest | None = None
) -> None:
    """A cancel that is `recorded` during a workflow task shows in history only after that task."""
    known = await read_tree(client, run, execution)
    if known.history.failure is not None and not known.closed:
        recovery.apply_unseen(known.ledger, [recorded] if recorded else [])
        if (reason := known.ledger.root.reason) is not None:
            entry = FeedEntry(reason=reason, execution=execution)
            await feed.write(client, known.history.task_queue, entry)  # Only it can reach a step.
        await stop_children(client, known)


async def wind_down(client: Client, run: str, by: str | None) -> None:
    """End a stranded run, and have its follow-up stop and undo what its ledger lists."""
    known = await read_tree(client, run)
    if not known.closed:
        if known.history.failure is None:
            below = ", ".join(known.ledger.root.stranded)
            advice = f"give this command {below}" if below else "use `countermand cancel`"
            raise UsageError(f"{run} is not stranded; {advice}")
        await stop_if_stranded(client, run, known.execution.execution)
        handle = client.get_workflow_handle(run, run_id=known.execution.execution)
        await handle.terminate(
            reason="it was stranded" + (f", and {by} wound it down" if by else "")
        )
    elif known.ledger.root.unclean != recovery.UNSWEPT:
        return
    await repairs.follow_up(client, known.execution, known.history.task_queue)


async def stop_children(client: Client, known: RunTree) -> None:
    """It needs neither the run's code nor the store, and is safe to repeat."""
    ledger, task_queue = known.ledger, known.history.task_queue
    unwanted = [
        entry
        for entry in filter(ledger.owns, ledger.subtree(ledger.root)[1:])
        if entry.live and entry.reason is not None and entry.on_cancel == "cancel"
    ]
    if tasks := [_only_ids(entry) for entry in unwanted if entry.kind == "agent"]:
        grace = known.history.handover().grace
        stops = Stops(owner=known.execution, task_queue=task_queue, grace=grace, tasks=tasks)
        stops.identity = ledger.root.identity
        with contextlib.suppress(WorkflowAlreadyStartedError):
            await bypassing_store(client).start_workflow(
                names.STOP_STRANDED,
                stops.plain(),
                id=names.stop_stranded_id(known.execution.execution),
                task_queue=names.control_queue(task_queue),
            )
    for child in unwanted:
        if child.run_id is not None and child.cause is None:
            await cancel_child(client, child)


async def cancel_child(client: Client, child: Entry) -> None:
    """Cancel a child workflow for a parent that cannot. If it fails, the next look tries again."""
    assert child.run_id is not None and child.reason is not None
    if child.raw is not None and child.execution is None:
        return  # The id may be another workflow's.
    request = CancelRequest(**dict(child.reason), door="parent")
    handle = client.get_workflow_handle(child.run_id, first_execution_run_id=child.execution)
    with contextlib.suppress(RPCError):
        await (handle.cancel() if child.raw else handle.signal(names.CANCEL, request.plain()))


def _only_ids(task: Entry) -> Entry:
    assert task.reason is not None
    reason = task.reason.model_copy(
        update={"note": task.reason.note and clip(task.reason.note, 200)}
    )
    large = dict.fromkeys(("input", "result", "question", "error", "obstacle"))
    return task.model_copy(update={**large, "choices": [], "reason": reason})
