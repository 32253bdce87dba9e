"""What a worker sets up for its namespace as it starts. Runs work without any of it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.client import (
    Client,
)
from temporalio.service import RPCError

from countermand.client import attributes
from countermand.client.rpc import translated
from countermand.model.errors import describe
from countermand.saga import visibility
from countermand.settings.config import Config
from countermand.settings.store import Folder, stores_of
from countermand.settings.store.users import RECORD_EVERY, SharedStore
from countermand.worker import sweep

_LONGEST_PAUSE = 60

logger = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def prepared(client: Client, task_queue: str, config: Config) -> AsyncIterator[None]:
    """What cannot be done at once is tried again for as long as the block lasts."""
    await _prepare(client, task_queue, config)
    chores = [_await_attributes(client), _record_store_use(client)]
    if config.sweep_every:
        chores.append(sweep.trigger_for_orphans(client, task_queue, config.sweep_every))
    tasks = [*map(asyncio.create_task, chores)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


async def _await_attributes(client: Client) -> None:
    """A server may refuse them for a minute after they were added, and anyone may add them."""
    pause = 1
    while client.namespace not in visibility.registered:
        await asyncio.sleep(pause := min(pause + 1, _LONGEST_PAUSE))
        with contextlib.suppress(RPCError):
            if (await attributes.registered(client)).keys:
                visibility.registered.add(client.namespace)
                logger.info("search attributes are registered now")


async def _record_store_use(client: Client) -> None:
    """A worker must be able to stop runs while the store is down, so it does not wait for this."""
    stores = stores_of(client.data_converter)
    for store in stores:
        if isinstance(store, Folder):
            await store.make_private()
    while stores and isinstance(store := stores[-1], SharedStore):
        try:
            await store.record_use()
            await asyncio.sleep(RECORD_EVERY)
        except Exception as error:
            logger.warning(f"cannot record this namespace in the store yet: {describe(error)}")
            await asyncio.sleep(_LONGEST_PAUSE)


async def _prepare(client: Client, task_queue: str, config: Config) -> None:
    with translated(client):
        if await register_search_attributes(client):
            visibility.registered.add(client.namespace)
        else:
            visibility.registered.discard(client.namespace)
            logger.warning("search attributes are not registered yet; see `countermand doctor`")
    if config.sweep_every:
        try:
            await sweep.install(client, task_queue, config.sweep_every)
        except RPCError as error:
            logger.warning(
                f"the sweep is not scheduled ({error.message}); see `countermand doctor`"
            )


async def register_search_attributes(client: Client) -> bool:
    if (await attributes.registered(client)).labels:
        return True
    keys = (*visibility.KEYS, visibility.LABELS)
    wanted = {key.name: IndexedValueType.ValueType(key.indexed_value_type) for key in keys}
    request = AddSearchAttributesRequest(namespace=client.namespace, search_attributes=wanted)
    with contextlib.suppress(RPCError):  # It may be forbidden, or another worker may be doing it.
        await client.operator_service.add_search_attributes(request)
    return (await attributes.registered(client)).keys
