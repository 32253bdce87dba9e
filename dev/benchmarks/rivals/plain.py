"""asyncio and aiohttp, with nothing durable."""

import asyncio

from dev.benchmarks.rivals import a2a
from dev.benchmarks.rivals.piped import Cancel, obey
from dev.benchmarks.shapes import Node


async def call_agent() -> None:
    known = []

    async def follow() -> None:
        async for task_id in a2a.stream():
            known.append(task_id)

    following = asyncio.create_task(follow())
    try:
        await asyncio.shield(following)
    except asyncio.CancelledError:
        await a2a.cancel(known[0])
        following.cancel()
        raise


async def fan(tree: Node) -> None:
    async with asyncio.TaskGroup() as group:
        for _ in range(tree["agents"]):
            group.create_task(call_agent())
        for child in tree["children"]:
            group.create_task(fan(child))


async def start(tree: Node) -> Cancel:
    root = asyncio.create_task(fan(tree))

    async def cancel() -> None:
        root.cancel()
        await asyncio.wait([root])

    return cancel


if __name__ == "__main__":
    asyncio.run(obey(start))
