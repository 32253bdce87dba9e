"""Why an open workflow is not getting on: what Temporal is trying again, or no worker has taken.

None of this is in a history. Temporal says it only in its description of the workflow.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC

from google.protobuf.timestamp_pb2 import Timestamp
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.converter import ActivitySerializationContext

from countermand.client import rpc, versions
from countermand.client.history.tree import RunTree
from countermand.model import names
from countermand.model.errors import clip, describe
from countermand.model.ledger import Ledger
from countermand.model.tracebacks import place_in

_MOMENT = 1
_FAILURES_OF_NOTE = 3
_MOST = 10


@dataclass(frozen=True)
class Delay:
    text: str
    needs_attention: bool = True


def may_need_attention(run: WorkflowExecutionDescription) -> bool:
    """A quick look, which spares most runs the reading of their history."""
    raw = run.raw_description
    return raw.HasField("pending_workflow_task") or any(
        pending.attempt > _FAILURES_OF_NOTE or _is_untaken(pending)
        for pending in raw.pending_activities
    )


async def in_tree(client: Client, tree: RunTree, root: WorkflowExecutionDescription) -> list[str]:
    """What holds up any workflow of an open tree, whose root has just been described."""

    async def of(run: str) -> list[Delay]:
        execution = tree.executions[run]
        now = root if execution == root.run_id else await rpc.describe(client, run, execution)
        return await delays(client, now, tree.ledger) if now and not now.close_time else []

    found = [each.text for some in await rpc.in_parallel(of, tree.executions) for each in some]
    return found[:_MOST]


async def delays(client: Client, run: WorkflowExecutionDescription, ledger: Ledger) -> list[Delay]:
    """Those that need attention come first. `ledger` is that of any tree which the run is in."""
    pending = sorted(run.raw_description.pending_activities, key=lambda each: -each.attempt)
    found = await _of_versions(client, run) or list(_of_workflow_task(run, ledger))
    for queue, waiting in _untaken_by_queue(run).items():
        more = f" and {len(waiting) - 1} more" if len(waiting) > 1 else ""
        what = _name(waiting[0], run.id, ledger) + more
        found.append(Delay(_no_worker(what, waiting[0].scheduled_time, queue)))
    for each in [each for each in pending if each.HasField("last_failure")][:_MOST]:
        error = await _last_error(client, run, each)
        text = f"{_name(each, run.id, ledger)} {_attempt(each)}: {error}"
        found.append(Delay(text, each.attempt > _FAILURES_OF_NOTE))
    return found


async def _of_versions(client: Client, run: WorkflowExecutionDescription) -> list[Delay]:
    """Where the workers that are up are not those that Temporal has the run's task for."""
    if (waited := versions.waited(run)) < _MOMENT:
        return []
    routing = await versions.routing(client, run.task_queue)
    if versions.pinned_to(run) not in (None, routing.current):
        return []
    is_served = routing.workers(routing.current, waited > versions.UNTAKEN_SECONDS)
    why = None if is_served else routing.why_unserved()
    return [Delay(f"{run.id} waits for a worker, because {why}")] if why else []


def _of_workflow_task(run: WorkflowExecutionDescription, ledger: Ledger) -> Iterator[Delay]:
    if not run.raw_description.HasField("pending_workflow_task"):
        return
    task = run.raw_description.pending_workflow_task
    if run.id in ledger.root.stranded and task.attempt <= 1 and versions.pinned_to(run):
        return  # The warning that it is stranded has said why.
    if not task.HasField("started_time") and _is_long_ago(task.scheduled_time):
        yield Delay(
            _no_worker(f"the workflow task of {run.id}", task.scheduled_time, run.task_queue)
        )
    elif run.id in ledger.root.stranded:
        yield Delay(
            f"the workflow task of the stranded {run.id} is on attempt {task.attempt}, since "
            f"{_clock(task.scheduled_time)}; Temporal tries it again until it succeeds"
        )
    elif task.attempt > 1 and task.HasField("started_time"):
        yield Delay(
            f"the workflow task of {run.id} has timed out, and is on attempt {task.attempt}; its "
            f"{run.history_length:,} events may be slow to replay, and until that is done it "
            "starts no step and no undo"
        )


def _untaken_by_queue(run: WorkflowExecutionDescription) -> dict[str, list[PendingActivityInfo]]:
    found: dict[str, list[PendingActivityInfo]] = {}
    for pending in filter(_is_untaken, run.raw_description.pending_activities):
        queue = pending.activity_options.task_queue.name or run.task_queue
        found.setdefault(queue, []).append(pending)
    return found


def _is_untaken(pending: PendingActivityInfo) -> bool:
    is_scheduled = pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
    return is_scheduled and _is_long_ago(pending.scheduled_time)


def _is_long_ago(then: Timestamp) -> bool:
    return 0 < then.seconds < time.time() - versions.UNTAKEN_SECONDS


def _no_worker(what: str, since: Timestamp, queue: str) -> str:
    return (
        f"no worker has taken {what} since {_clock(since)}; "
        f"none polls the task queue {queue!r}, or all are full"
    )


def _name(pending: PendingActivityInfo, run: str, ledger: Ledger) -> str:
    id = pending.activity_id
    for entry in ledger.entries.values():
        if id == names.undo_id(entry.key):
            return f"the undo of {ledger.path(entry)}"
        is_step = entry.kind == "step" and entry.live and entry.owner == run
        if is_step and id.endswith(f".{entry.order[-1]}"):
            return ledger.path(entry)
    return f"the activity {pending.activity_type.name}"


def _attempt(pending: PendingActivityInfo) -> str:
    most = f" of {pending.maximum_attempts}" if pending.maximum_attempts else ""
    if pending.HasField("next_attempt_schedule_time"):
        due = _clock(pending.next_attempt_schedule_time)
        return f"will have attempt {pending.attempt}{most} at {due}; the last one failed"
    return f"is on attempt {pending.attempt}{most}; the last one failed"


async def _last_error(
    client: Client, run: WorkflowExecutionDescription, pending: PendingActivityInfo
) -> str:
    context = ActivitySerializationContext(
        namespace=client.namespace,
        activity_id=pending.activity_id,
        activity_type=pending.activity_type.name,
        activity_task_queue=pending.activity_options.task_queue.name or run.task_queue,
        workflow_id=run.id,
        workflow_type=run.workflow_type,
        is_local=False,
    )
    failure = pending.last_failure
    if failure.HasField("server_failure_info") and failure.HasField("cause"):
        failure = failure.cause  # Temporal has cut a long one short, and put its own around it.
    try:
        error = await client.data_converter.with_context(context).decode_failure(failure)
    except Exception as unread:
        return f"its error cannot be read ({describe(unread)})"
    place = place_in(failure.stack_trace)
    return clip(" ".join(str(error).split()), 400) + (f" (at {place})" if place else "")


def _clock(moment: Timestamp) -> str:
    return f"{moment.ToDatetime(UTC):%Y-%m-%d %H:%M:%S} UTC"
