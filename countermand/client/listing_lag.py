"""Waits for Temporal's listing, which is behind its runs by a time that nobody can know ahead.

The evidence is a workflow of our own: once that is listed, so are the runs that started before it,
give or take the differences between Temporal's shards, for which there is a margin.
"""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from datetime import timedelta

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from countermand.client.queries import executions, quoted
from countermand.model import names
from countermand.model.errors import Unavailable
from countermand.settings import visibility_reads

USUAL = 1.0
"""How long Temporal usually takes, at most, to list a new run."""
PATIENCE = 30.0
"""How long a reply that is meant to be quick waits for the listing."""
_LONGEST_MARGIN = 5.0
_SHORTEST_PAUSE = 0.25
"""Between two looks. Any faster, and one waiter would use up the namespace's reads."""


class ListingBehind(Unavailable):
    """Its message is fit for any caller."""


async def is_listed(client: Client, id: str) -> bool:
    return bool([each async for each in executions(client, id)])


async def until_listed(client: Client, id: str) -> float:
    """Gives the seconds that it took."""
    return await _until(lambda: is_listed(client, id))


async def until_execution_is_listed(client: Client, execution: str) -> None:
    """And so are the earlier ones of its id, which are on the same shard."""
    query = f"RunId = {quoted(execution)}"
    await _until(lambda: visibility_reads.next_page(client.list_workflows(query)))
    await asyncio.sleep(_SHORTEST_PAUSE)  # A shard writes several at once, in any order.


async def _until(look: Callable[[], Awaitable[object]]) -> float:
    began = time.monotonic()
    while not await look():
        await asyncio.sleep(min(max((time.monotonic() - began) / 4, _SHORTEST_PAUSE), 1))
    return time.monotonic() - began


async def catch_up(client: Client, id: str, patience: float | None, after: float = 0) -> None:
    """Wait until the listing has all that started up to `after` seconds after the workflow `id`.

    Raises TimeoutError if that workflow is not listed within `patience`.
    """
    async with asyncio.timeout(patience):
        lag = await until_listed(client, id)
    await asyncio.sleep(max(after + min(lag, _LONGEST_MARGIN), USUAL - lag))


async def catch_up_to_now(client: Client, patience: float | None = None) -> None:
    """Wait until the listing has all that has started so far, or raise ListingBehind.

    A caller who may only read has no way to tell, and waits for the usual time.
    """
    try:
        marker = await _start_marker(client)
    except RPCError as error:
        if error.status != RPCStatusCode.PERMISSION_DENIED:
            raise
        return await asyncio.sleep(USUAL)
    try:
        await catch_up(client, marker, patience := patience or PATIENCE)
    except TimeoutError:
        raise ListingBehind(
            f"Temporal's listing is throttled, or over {patience:g}s behind, so it cannot say "
            "which runs there are; try again later"
        ) from None


async def _start_marker(client: Client) -> str:
    """Start a workflow that no worker runs, only to see when it is listed. Gives its id."""
    marker = await client.start_workflow(
        names.LISTING_MARKER,
        id=f"{names.LISTING_MARKER}/{uuid.uuid4()}",
        task_queue=names.LISTING_MARKER,
        execution_timeout=timedelta(seconds=1),
    )
    return marker.id
