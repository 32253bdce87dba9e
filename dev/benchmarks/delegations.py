"""Countermand's entry."""

import asyncio

from temporalio import activity

from countermand import Saga, delegation
from dev.benchmarks.shapes import Node


async def _branch(saga: Saga, tree: Node) -> None:
    await saga.gather(
        *(saga.delegate("agent", "work") for _ in range(tree["agents"])),
        *(saga.branch(_branch, child) for child in tree["children"]),
    )


@delegation(grace="5m")
async def fan(saga: Saga, tree: Node) -> None:
    if tree.get("branches"):
        await _branch(saga, tree)
        return
    await saga.gather(
        *(saga.delegate("agent", "work") for _ in range(tree["agents"])),
        *(saga.delegate(fan, child) for child in tree["children"]),
    )


@activity.defn
async def occupy() -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(1)


@delegation
async def hog(saga: Saga, slots: int) -> None:
    await saga.gather(*(saga.step(occupy, timeout="1h") for _ in range(slots)))
