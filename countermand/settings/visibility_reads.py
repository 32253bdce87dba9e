"""Every read of Temporal's visibility store, which takes ten a second from a whole namespace.

Temporal's SDK gives up on a throttled call within ten seconds. These wait their turn for longer.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

PATIENCE = 120.0
"""How long one read may be throttled before its error is raised."""
_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 5.0

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Listing(Protocol[T_co]):
    """Any of the SDK's: of workflows, schedules or activities."""

    @property
    def current_page(self) -> Sequence[T_co] | None: ...

    @property
    def next_page_token(self) -> bytes | None: ...

    async def fetch_next_page(self) -> None: ...


async def patiently(read: Callable[[], Awaitable[T]]) -> T:
    deadline, pause = time.monotonic() + PATIENCE, _FIRST_PAUSE
    while True:
        try:
            return await read()
        except RPCError as error:
            if error.status != RPCStatusCode.RESOURCE_EXHAUSTED or time.monotonic() > deadline:
                raise
        await asyncio.sleep(random.uniform(0, pause))
        pause = min(pause * 2, _LONGEST_PAUSE)


async def next_page(listing: Listing[T]) -> Sequence[T]:
    await patiently(listing.fetch_next_page)
    return listing.current_page or ()


async def pages(listing: Listing[T]) -> AsyncIterator[Sequence[T]]:
    yield await next_page(listing)
    while listing.next_page_token:
        yield await next_page(listing)


async def workflows(
    client: Client, query: str, page_size: int = 1000
) -> AsyncIterator[WorkflowExecution]:
    async for page in pages(client.list_workflows(query, page_size=page_size)):
        for each in page:
            yield each


async def count(client: Client, query: str) -> int:
    return (await patiently(lambda: client.count_workflows(query))).count
