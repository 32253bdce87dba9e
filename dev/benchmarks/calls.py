"""The same calls, each with an undo: as `@effect` functions inside one step, and as steps."""

import asyncio
from collections import Counter
from typing import Any

from temporalio import activity

from countermand import Saga, Undo, UsageError, delegation, effect

_PAUSE = 0.2
"""Long enough that no two signals share a workflow task, as with real tools and a real model."""
made = Counter[str]()
"""The calls of the step and of its undo, in this process."""


@activity.defn
async def unbook(undo: Undo[Any, int]) -> None:
    made["undo"] += 1


@activity.defn
async def book_as_a_step(room: int) -> int:
    made["step"] += 1
    return room


@effect(undo=unbook)
async def book(room: int) -> int:
    return room


@activity.defn
async def book_many(count: int) -> None:
    for room in range(count):
        await book(room)


@effect(undo=unbook)
async def book_slowly(room: int) -> int:
    return await asyncio.sleep(_PAUSE, room)


@activity.defn
async def book_many_slowly(count: int) -> None:
    for room in range(count):
        await book_slowly(room)
        await asyncio.sleep(_PAUSE)


@delegation
async def spaced(saga: Saga, count: int) -> None:
    await saga.step(book_many_slowly, count, timeout="10m")


@delegation
async def effects(saga: Saga, count: int) -> None:
    await saga.step(book_many, count, timeout="10m")


@delegation
async def steps(saga: Saga, count: int) -> None:
    for room in range(count):
        await saga.step(book_as_a_step, room, undo=unbook)


@delegation(keep_on=["dependency-failed"])
async def stopping(saga: Saga, order: dict[str, int]) -> None:
    for room in range(order["count"]):
        await saga.step(book_as_a_step, room, undo=unbook)
    if order["fails"]:
        raise UsageError("it stops here")


@delegation
async def waiting(saga: Saga, count: int) -> None:
    for room in range(count):
        await saga.step(book_as_a_step, room, undo=unbook)
    await asyncio.sleep(86_400)
