"""How the rivals that have no server take their orders: a line in, a line out."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable

from dev.benchmarks.shapes import Node

Cancel = Callable[[], Awaitable[object]]


async def obey(start: Callable[[Node], Awaitable[Cancel]]) -> None:
    """Start a tree on one line, and cancel it on the next. Answer once it has settled."""
    orders = asyncio.StreamReader()
    loop = asyncio.get_running_loop()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    print("ready", flush=True)
    while line := await orders.readline():
        cancel = await start(json.loads(line))
        await orders.readline()
        await cancel()
        print("settled", flush=True)
