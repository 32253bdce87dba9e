"""Writes and follows a task queue's feed of cancels.

The feed is the history of a workflow that no worker runs, and its entries are signals to it. Before
that history fills, a reader replaces the workflow with a new one, whose header names the old.
"""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

from temporalio.api.common.v1 import WorkflowType
from temporalio.api.enums.v1 import WorkflowIdConflictPolicy
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.service import RPCError

from countermand.addons.feed.rules import FeedEntry
from countermand.client.connection import ClientHooks
from countermand.client.history.reader import time_of
from countermand.client.rpc import decode, describe, is_gone
from countermand.model import names
from countermand.model.messages import CancelRequest

_EVENTS = 2000
"""Temporal refuses the 10,001st signal."""
_LIFETIME = timedelta(days=1)
"""So that the feed of a task queue which has no workers left goes away."""
_WRITE_WAIT = timedelta(seconds=1)
_WAIT_AN_ENTRY = timedelta(milliseconds=100)
"""A burst of cancels slows Temporal, and the runs of a write that is given up are told last."""
_LONGEST_WAIT = 30.0
_AT_ONCE = 100
_LOOK_BACK = 10


@dataclass
class _Outbox:
    entries: dict[int, dict[str, Any]] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


_outboxes: WeakValueDictionary[object, _Outbox] = WeakValueDictionary()


async def write(client: Client, task_queue: str, entry: FeedEntry) -> None:
    """The feed only makes a cancel quicker, so a failure is no error.

    Temporal takes one workflow's signals one at a time, so the entries that come during a write
    leave together in the next.
    """
    key = asyncio.get_running_loop(), id(client), task_queue
    outbox, plain = _outboxes.setdefault(key, _Outbox()), entry.plain()
    outbox.entries[id(plain)] = plain
    try:
        async with asyncio.timeout(_LONGEST_WAIT), outbox.lock:
            while id(plain) in outbox.entries:
                wait = _WRITE_WAIT + _WAIT_AN_ENTRY * (len(outbox.entries) - 1)
                some = [outbox.entries.pop(each) for each in [*outbox.entries][:_AT_ONCE]]
                try:
                    await client.get_workflow_handle(names.feed_id(task_queue)).signal(
                        names.FEED_ENTRY, args=some, rpc_timeout=wait
                    )
                except RPCError:
                    if len(some) == 1 and outbox.entries:  # It was the first of a burst.
                        outbox.entries = {id(plain): plain, **outbox.entries}
    except TimeoutError:
        pass
    finally:
        outbox.entries.pop(id(plain), None)


class FeedWriter(ClientHooks):
    async def announce(
        self, client: Client, run: WorkflowExecutionDescription, cancel: CancelRequest
    ) -> None:
        entry = FeedEntry(reason=cancel.reason, execution=run.run_id, stop_by=cancel.stop_by)
        await write(client, run.task_queue, entry)


class FeedReader:
    def __init__(self, client: Client, task_queue: str) -> None:
        self._client = client
        self._id = names.feed_id(task_queue)
        self._execution: str | None = None
        self._event_id = 0

    async def read(self, wait: bool) -> AsyncIterator[tuple[FeedEntry, float]]:
        """Each entry since the last that was read, with its time. To `wait` is to follow the
        current workflow until it is replaced. Call it again after an error.
        """
        for execution in await self._unread():
            if execution != self._execution:
                self._execution, self._event_id = execution, 0
            handle = self._client.get_workflow_handle(self._id, run_id=execution)
            async for event in handle.fetch_history_events(wait_new_event=wait, page_size=1000):
                if event.event_id > self._event_id:
                    self._event_id = event.event_id
                    for entry in await self._entries(event):
                        yield entry, time_of(event)
                if event.event_id % _EVENTS == 0:
                    await self._current(full=execution)

    async def _entries(self, event: HistoryEvent) -> list[FeedEntry]:
        signal, found = event.workflow_execution_signaled_event_attributes, []
        for payload in signal.input.payloads if signal.signal_name == names.FEED_ENTRY else ():
            with contextlib.suppress(Exception):  # What cannot be read must not block what follows.
                value = await decode(self._client, self._id, payload)
                found.append(FeedEntry.model_validate(value))
        return found

    async def _unread(self) -> list[str]:
        """The workflows since the one last read, oldest first. A new reader takes the last two."""
        found = [await self._current()]
        while found[0] != self._execution and len(found) < (_LOOK_BACK if self._execution else 2):
            previous = await self._previous(found[0])
            if previous is None or await describe(self._client, self._id, previous) is None:
                break
            found.insert(0, previous)
        return found

    async def _previous(self, execution: str) -> str | None:
        handle = self._client.get_workflow_handle(self._id, run_id=execution)
        try:
            first = await anext(handle.fetch_history_events(page_size=1))
        except RPCError as error:
            if is_gone(error):
                return None
            raise
        header = first.workflow_execution_started_event_attributes.header.fields
        return header[names.FEED].data.decode() if names.FEED in header else None

    async def _current(self, full: str | None = None) -> str:
        """The open workflow, which is started if there is none, or if it is the `full` one."""
        latest = await describe(self._client, self._id)
        if latest is not None and latest.close_time is None and latest.run_id != full:
            return latest.run_id
        policies = WorkflowIdConflictPolicy
        request = StartWorkflowExecutionRequest(
            namespace=self._client.namespace,
            workflow_id=self._id,
            workflow_type=WorkflowType(name=names.FEED),
            task_queue=TaskQueue(name=self._id),
            identity=self._client.identity,
            # The same for all who replace one workflow, so that Temporal starts only one.
            request_id=latest.run_id if latest else str(uuid.uuid4()),
            workflow_id_conflict_policy=policies.WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING
            if latest and latest.close_time is None
            else policies.WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING,
        )
        if latest is not None:
            request.header.fields[names.FEED].data = latest.run_id.encode()
        request.workflow_run_timeout.FromTimedelta(_LIFETIME)
        started = await self._client.workflow_service.start_workflow_execution(request, retry=True)
        return started.run_id
