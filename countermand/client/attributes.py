"""Learns which of our search attributes a start may carry, with no read of the visibility store.

Temporal refuses a start that has one which is not registered, even a start that it would then
refuse as a repeat. So the question is put as the start of one workflow that no worker runs.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from temporalio.client import Client
from temporalio.common import SearchAttributePair, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from countermand.model import names
from countermand.saga import visibility

# With these values, no search for runs in trouble finds that workflow.
_KEYS: list[SearchAttributePair[Any]] = [
    SearchAttributePair(visibility.STATE, "none"),
    SearchAttributePair(visibility.REASON, "none"),
    SearchAttributePair(visibility.PRINCIPAL, names.LISTING_MARKER),
    SearchAttributePair(visibility.CLEAN, True),
    SearchAttributePair(visibility.SLOW, False),
    SearchAttributePair(visibility.CANCELING_SINCE, datetime(2200, 1, 1, tzinfo=UTC)),
]
_LABELS = SearchAttributePair(visibility.LABELS, ["none"])


@dataclass(frozen=True)
class Registered:
    keys: bool = False
    """All of `visibility.KEYS`."""
    labels: bool = False
    """Those, and `visibility.LABELS` too."""


async def registered(client: Client) -> Registered:
    if await _are_taken(client, [*_KEYS, _LABELS]):
        return Registered(keys=True, labels=True)
    return Registered(keys=await _are_taken(client, _KEYS))


async def _are_taken(client: Client, attributes: list[SearchAttributePair[Any]]) -> bool:
    try:
        with contextlib.suppress(WorkflowAlreadyStartedError):
            await client.start_workflow(
                names.LISTING_MARKER,
                id=f"{names.LISTING_MARKER}/attributes",
                task_queue=names.LISTING_MARKER,
                execution_timeout=timedelta(seconds=1),
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                search_attributes=TypedSearchAttributes(attributes),
            )
    except RPCError as error:
        if error.status in (RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.PERMISSION_DENIED):
            return False
        raise
    return True


class Remembered:
    """Starts that come together share one question.

    A refusal is not remembered: a server repeats it for a while after the attributes are added.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._known = Registered()
        self._asking: asyncio.Task[Registered] | None = None

    async def get(self, labels: bool) -> Registered:
        """The answer about labels may be an old refusal, unless they are asked for."""
        if not (self._known.labels if labels else self._known.keys):
            if self._asking is None or self._asking.done():
                self._asking = asyncio.create_task(registered(self._client))
                # All who wait for it may have been cancelled by the time that it fails.
                self._asking.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._known = await asyncio.shield(self._asking)
        return self._known
