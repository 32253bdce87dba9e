"""Gets a cancel to the children of a run that cannot pass it on."""

import contextlib
import time

from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from countermand.addons.feed import client as feed
from countermand.addons.feed.rules import FeedEntry
from countermand.client import cancels, versions
from countermand.client.connection import ClientHooks
from countermand.client.history.tree import RunTree, read_tree, stranded_children
from countermand.model import names, recovery
from countermand.model.entry import RunEntry, TaskEntry, WorkflowEntry, only
from countermand.model.errors import clip
from countermand.model.messages import CancelRequest, Stops
from countermand.saga import priorities
from countermand.settings.converter import bypassing_store


class PassOnIfStranded(ClientHooks):
    async def after_cancel(
        self, client: Client, run: WorkflowExecutionDescription, cancel: CancelRequest | None
    ) -> None:
        """A worker does the same at the task's next failure, but that may be minutes away."""
        with contextlib.suppress(RPCError):
            if cancel is None or may_be_stranded(run) or await versions.lost_by(client, run):
                await stop_if_stranded(client, run.id, run.run_id, cancel)


def may_be_stranded(run: WorkflowExecutionDescription) -> bool:
    """A workflow task that fails is tried again, and from then on the SDK lets it time out."""
    task = run.raw_description.pending_workflow_task
    is_slow = task.HasField("started_time") and time.time() - task.started_time.seconds > 2
    return task.attempt > 1 or is_slow


async def stop_if_stranded(
    client: Client, run: str, execution: str, recorded: CancelRequest | None = None
) -> bool:
    """Whether it is. A cancel `recorded` during a workflow task is in history only after it."""
    known = await read_tree(client, run, execution)
    if known.is_stranded:
        recovery.apply_unseen(known.ledger, [recorded] if recorded else [])
        if (reason := known.ledger.root.reason) is not None and not known.ledger.root.to_keep:
            entry = FeedEntry(reason=reason, execution=execution)
            await feed.write(client, known.history.task_queue, entry)  # Only it can reach a step.
        await stop_children(client, known)
        for child in await stranded_children(client, known):
            await stop_if_stranded(client, child.execution.run, child.execution.execution)
    return known.is_stranded


async def stop_children(client: Client, known: RunTree) -> None:
    """It needs neither the run's code nor the store, and is safe to repeat."""
    ledger, task_queue = known.ledger, known.history.task_queue
    unwanted = [
        entry
        for entry in filter(ledger.owns, ledger.subtree(ledger.root)[1:])
        if entry.live and entry.reason is not None and entry.on_cancel == "cancel"
    ]
    if tasks := [_only_ids(entry) for entry in only(TaskEntry, unwanted)]:
        grace = known.history.handover().grace
        stops = Stops(owner=known.execution, task_queue=task_queue, grace=grace, tasks=tasks)
        stops.identity = ledger.root.identity
        principal = stops.identity.principal if stops.identity else None
        with contextlib.suppress(WorkflowAlreadyStartedError):
            await bypassing_store(client).start_workflow(
                names.STOP_STRANDED,
                stops.plain(),
                id=names.stop_stranded_id(known.execution.execution),
                task_queue=names.control_queue(task_queue),
                priority=priorities.of(principal, urgent=True),
            )
    for child in unwanted:
        knows = isinstance(child, RunEntry) and child.cause is not None
        if isinstance(child, WorkflowEntry) and child.run_id is not None and not knows:
            await cancels.cancel_for_parent(client, child)


def _only_ids(task: TaskEntry) -> TaskEntry:
    assert task.reason is not None
    reason = task.reason.model_copy(
        update={"note": task.reason.note and clip(task.reason.note, 200)}
    )
    large = dict.fromkeys(("input", "result", "question", "error", "obstacle"))
    return task.model_copy(update={**large, "choices": [], "reason": reason})
