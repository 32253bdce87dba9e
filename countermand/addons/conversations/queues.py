"""Reads a conversation's queue from its history, and joins it. Neither needs a worker."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from pydantic import ValidationError
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from countermand.addons.conversations import rules
from countermand.addons.conversations.rules import Change, Key, Place, Queue
from countermand.client import rpc
from countermand.model import names
from countermand.model.errors import Busy, CountermandError, UsageError
from countermand.model.messages import Options
from countermand.saga import priorities


@dataclass
class Found:
    queue: Queue
    task_queue: str | None = None
    """None if there is no such conversation."""


async def read(client: Client, key: Key) -> Found:
    found = Found(Queue(key=key))
    try:
        async for event in client.get_workflow_handle(key.id).fetch_history_events():
            started = event.workflow_execution_started_event_attributes
            signal = event.workflow_execution_signaled_event_attributes
            if started.task_queue.name:
                given = await rpc.decode(client, key.id, started.input.payloads[0])
                found = Found(Queue.model_validate(given), started.task_queue.name)
            elif signal.signal_name == names.CLAIM:
                change = await rpc.decode(client, key.id, signal.input.payloads[0])
                with contextlib.suppress(ValidationError):
                    found.queue.take(Change.model_validate(change))
    except RPCError as error:
        if not rpc.is_gone(error):
            raise
    return found


async def send(client: Client, found: Found, change: Change, task_queue: str | None = None) -> None:
    """If someone has ended the workflow, a new one goes on from what that knew."""
    moves = task_queue is not None and found.task_queue not in (None, task_queue)
    policies = WorkflowIDConflictPolicy
    await client.start_workflow(
        names.CONVERSATION,
        found.queue.plain(),
        id=found.queue.key.id,
        task_queue=task_queue or found.task_queue or "",
        id_conflict_policy=policies.TERMINATE_EXISTING if moves else policies.USE_EXISTING,
        start_signal=names.CLAIM,
        start_signal_args=[change.plain()],
        static_summary="the order of a conversation's runs",
        priority=priorities.of(found.queue.key.principal),
    )


async def note_change(client: Client, key: Key, run: str) -> None:
    if (found := await read(client, key)).task_queue is not None:
        await send(client, found, Change(changed=run))


@contextlib.asynccontextmanager
async def joining(client: Client, key: Key, place: Place, task_queue: str) -> AsyncIterator[None]:
    """Start the run within this block. Raises Busy if it may not be started.

    The order of claims in history decides, so of two at once only one finds the conversation idle.
    """
    found = await read(client, key)
    await check_room(client, found.queue, place)
    if found.task_queue not in (None, task_queue) and await _open(client, found.queue, place):
        raise Busy(
            f"the conversation {key.name} has a run open on the task queue {found.task_queue!r}; "
            "it can move to another once that has settled"
        )
    await send(client, found, Change(claim=place), task_queue)
    try:
        await check_room(client, (await read(client, key)).queue, place)
        yield
    except WorkflowAlreadyStartedError:
        raise  # The place is that of a twin, or else it is passed over.
    except Exception:
        with contextlib.suppress(RPCError, CountermandError):  # It would lapse by itself.
            await client.get_workflow_handle(key.id).signal(
                names.CLAIM, Change(withdrawn=place.run).plain()
            )
        raise


async def check_room(client: Client, queue: Queue, place: Place) -> None:
    name, ahead = queue.key.name, len(queue.past[-1:] + queue.ahead_of(place.run))
    if ahead > rules.PLACES:
        raise Busy(f"the conversation {name} is full; wait for its open run, or cancel that")
    if place.when_busy == "reject" and (busy := await _open(client, queue, place)):
        raise Busy(f"the conversation {name} is busy with {busy[0]}; wait for it, or cancel it")
    may_be_full = place.when_busy == "queue" and ahead > rules.WAITING
    if may_be_full and len(await _open(client, queue, place)) > rules.WAITING:
        raise Busy(
            f"the conversation {name} has {rules.WAITING} runs waiting, which is its limit; "
            "wait for them, or cancel some"
        )


async def _open(client: Client, queue: Queue, place: Place) -> list[str]:
    """The runs ahead of this place that are open, or are about to be started."""
    ahead = {each.run: each.time for each in queue.ahead_of(place.run)}
    ids = [*(each.run for each in queue.past[-1:] if each.run != place.run), *ahead]

    async def is_open(id: str) -> bool:
        if (run := await rpc.describe(client, id)) is None:
            return time.time() - ahead.get(id, 0) < rules.PATIENCE
        return run.close_time is None

    return [id for id, is_so in zip(ids, await rpc.in_parallel(is_open, ids), strict=True) if is_so]


async def key_of(run: WorkflowExecutionDescription) -> Key | None:
    """That of the conversation which a run, or a rewind, is in."""
    if run.workflow_type == names.REWIND:
        return Key.model_validate(await run.memo_value(names.CONVERSATION))
    with contextlib.suppress(ValueError, UsageError):
        options = Options.model_validate(await run.memo_value(names.OPTIONS, None) or {})
        return Key.of(run.workflow_type, options)
    return None


async def members(
    client: Client, queue: Queue, ids: list[str]
) -> list[WorkflowExecutionDescription]:
    """Those of these runs that have been started, and in this conversation."""
    found = await rpc.in_parallel(lambda id: rpc.describe(client, id), dict.fromkeys(ids))
    return [run for run in found if run and await key_of(run) == queue.key]
