"""A program that every version can run. `python -m` starts one run of it for each way to end."""

import asyncio
import sys
import uuid

from temporalio import activity

import countermand
from activities.trip import put
from countermand import Saga, Undo, delegation

LARGE = 200_000
ENDS = ("canceled", "completed", "asking", "undoing", "unclean", "terminated")


@activity.defn
async def hold(ref: str) -> str:
    (await put(f"holds/{ref}", {"amount": 1})).raise_for_status()
    return ref.ljust(LARGE, ".")


@activity.defn
async def void(undo: Undo[str, str]) -> None:
    assert undo.result == undo.input.ljust(LARGE, ".")
    (await put(f"holds/{undo.input}/void")).raise_for_status()


@delegation
async def side_order(saga: Saga, ref: str) -> None:
    await saga.step(hold, ref, undo=void)


@delegation
async def order(saga: Saga, padded: str) -> str:
    end = padded.rstrip(".")
    # A replay computes another ref, which only today's undo is safe from.
    ref = f"{end}-{uuid.uuid4()}" if end == "canceled" else end
    options = {"undo_attempts": 1} if end == "unclean" else {}
    receipt = await saga.step(hold, ref, name="card", undo=void, undo_timeout=4, **options)
    if end == "canceled":
        await saga.delegate(side_order, "earlier-child", name="earlier")
    if end == "asking":
        await saga.approve("Go?")
    else:
        await saga.delegate("agent", end, name="guide")
    if end == "canceled":
        await saga.delegate(side_order, "later-child", name="later")
        await saga.delegate("agent", "encore", name="encore")
    return padded + receipt


async def main(prefix):
    client = await countermand.connect()
    for end in ENDS:
        await client.start("order", end.ljust(LARGE, "."), id=f"{prefix}-{end}")
    print(countermand.__file__)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
