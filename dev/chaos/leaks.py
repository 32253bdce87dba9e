"""A delegation to cancel, and one that says what its worker's process is holding."""

import asyncio
import gc

import psutil
from temporalio import activity

from countermand import Reply, Saga, Undo, delegation


@activity.defn
async def forget(undo: Undo[str, Reply]) -> None:
    pass


@delegation
async def chore(saga: Saga, name: str) -> None:
    await saga.delegate("agent", name, undo=forget)


@activity.defn
async def measure() -> dict[str, int]:
    gc.collect()
    process = psutil.Process()
    return {
        "sockets": len(process.net_connections()),
        "files": process.num_fds(),
        "tasks": len(asyncio.all_tasks()),
        "objects": len(gc.get_objects()),
        "megabytes": process.memory_info().rss // 2**20,
    }


@delegation
async def vitals(saga: Saga) -> dict[str, int]:
    return await saga.step(measure)
