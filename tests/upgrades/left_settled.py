"""A program that 0.2.0 can run. `python -m` settles runs of it, and leaves one open."""

import asyncio
import contextlib
import sys

from temporalio import activity

import countermand
from activities.trip import put
from countermand import ChildFailed, Reply, Saga, Undo, delegation, step_key

ORDERS = {
    "completed": ["step", "task", "adopted", "own", "last"],
    "mended": ["step", "failing"],
    "canceled": ["plain", "mail", "step", "ask"],
    "open": ["step", "task", "adopted", "last", "ask"],
}
_tried = set()


@activity.defn
async def hold(ref: str) -> str:
    (await put(f"holds/{ref}@{step_key()}", {"amount": 1})).raise_for_status()
    return step_key()


@activity.defn
async def void(undo: Undo[str, str]) -> None:
    assert undo.result == undo.step_key
    if undo.input.endswith("failing") and undo.input not in _tried:
        _tried.add(undo.input)
        raise RuntimeError("not yet")
    (await put(f"holds/{undo.input}@{undo.step_key}/void")).raise_for_status()


@activity.defn
async def recall(undo: Undo[str, Reply]) -> None:
    letter = {"to": undo.input, "text": undo.result.text}
    (await put(f"letters/{undo.step_key}", letter)).raise_for_status()


@delegation
async def part(saga: Saga, ref: str) -> str:
    return await saga.step(hold, ref, undo=void)


async def failing(saga, ref):
    await saga.step(hold, ref, undo=void, undo_attempts=1)
    raise ValueError("no")


async def perform(saga, word, ref):
    match word:
        case "task":
            return (await saga.delegate("agent", ref, name=word, undo=recall)).text
        case "adopted" | "own":
            return await saga.delegate(part, ref, name=word, adopt=word == "adopted")
        case "plain" | "mail":
            return await saga.step(hold, ref, name=word, irreversible=word == "mail")
        case "failing":
            with contextlib.suppress(ChildFailed):
                await saga.branch(failing, ref)
        case "ask":
            await saga.approve("Go?")
        case _:
            return await saga.step(hold, ref, name=word, undo=void)
    return None


@delegation
async def errands(saga: Saga, order: str) -> list:
    return [await perform(saga, word, f"{order}-{word}") for word in ORDERS[order]]


async def main(prefix):
    client = await countermand.connect()
    runs = {each: await client.start("errands", each, id=f"{prefix}-{each}") for each in ORDERS}
    for each in ("canceled", "open"):
        while not (await runs[each].show()).questions:
            await asyncio.sleep(0.1)
    await runs["canceled"].cancel()
    assert (await runs["canceled"].outcome()).clean and (await runs["completed"].outcome()).clean
    assert not (await runs["mended"].outcome()).clean and (await runs["mended"].retry()).clean
    follow_ups = "WorkflowType = 'countermand.follow-up' AND ExecutionStatus = 'Completed'"
    query = f"TaskQueue = '{client.task_queue}' AND {follow_ups}"
    while not [each async for each in client.temporal.list_workflows(query)]:
        await asyncio.sleep(0.1)
    print(countermand.__file__)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
