"""Keeps a query from changing the commands that a workflow gives next.

A query that has waited for a worker comes with all the history that there is by then. The SDK shows
the code even those events that no workflow task has completed with, and keeps its commands for the
next task. A replay would show them together with that task's own events, get other commands, and
fail for good. So a workflow that a query may have taken past its last task is evicted.
"""

import contextlib
from collections.abc import Awaitable, Callable

from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import Worker

from countermand.client.rpc import newest_first
from countermand.worker import _sdk


def evict_after_uncommitted_events(worker: Worker) -> None:
    client = worker.config(active_config=True)["client"]
    ids: dict[str, str] = {}
    shown: dict[str, int] = {}
    """By execution, the last event that its code has seen, until a query has checked that."""

    async def handle(act: _sdk.Activation, proceed: Callable[[], Awaitable[None]]) -> None:
        execution = act.execution
        if act.workflow_id:
            ids[execution] = act.workflow_id
        if act.is_eviction:
            ids.pop(execution, None)
            shown.pop(execution, None)
        elif act.is_only_query:
            last = shown.pop(execution, None)
            if last and not await _began_completed_task(client, ids[execution], execution, last):
                _sdk.request_eviction(worker, execution)
        elif not act.has_query:
            shown[execution] = act.history_length
        await proceed()

    _sdk.around_activations(worker, handle)


async def _began_completed_task(client: Client, run: str, execution: str, event_id: int) -> bool:
    with contextlib.suppress(RPCError):
        async for event in newest_first(client, run, execution):
            if event.event_id <= event_id + 1:
                return event.workflow_task_completed_event_attributes.started_event_id == event_id
    return False
