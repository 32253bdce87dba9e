"""Waits for Temporal's listing, which is behind its runs by a time that nobody can know ahead.

The evidence is a workflow of our own: once that is listed, so are the runs that started before it,
give or take the differences between Temporal's shards, for which there is a margin.
"""

import asyncio
import time
import uuid
from datetime import timedelta

from temporalio.client import Client

from countermand.client.queries import executions
from countermand.model import names

USUAL = 1.0
"""How long Temporal usually takes, at most, to list a new run."""
PATIENCE = 30.0
"""How long a reply that is meant to be quick waits for the listing."""
_LONGEST_MARGIN = 5.0


async def is_listed(client: Client, id: str) -> bool:
    return bool([each async for each in executions(client, id)])


async def until_listed(client: Client, id: str) -> float:
    """Gives the seconds that it took."""
    began = time.monotonic()
    while not await is_listed(client, id):
        await asyncio.sleep(min(max((time.monotonic() - began) / 4, 0.1), 1))
    return time.monotonic() - began


async def catch_up(client: Client, id: str, patience: float | None, after: float = 0) -> None:
    """Wait until the listing has all that started up to `after` seconds after the workflow `id`.

    Raises TimeoutError if that workflow is not listed within `patience`.
    """
    async with asyncio.timeout(patience):
        lag = await until_listed(client, id)
    await asyncio.sleep(max(after + min(lag, _LONGEST_MARGIN), USUAL - lag))


async def start_marker(client: Client) -> str:
    """Start a workflow that no worker runs, only to see when it is listed. Gives its id."""
    marker = await client.start_workflow(
        names.LISTING_MARKER,
        id=f"{names.LISTING_MARKER}/{uuid.uuid4()}",
        task_queue=names.LISTING_MARKER,
        execution_timeout=timedelta(seconds=1),
    )
    return marker.id
