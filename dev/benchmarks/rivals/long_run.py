"""Hand-written Temporal: many activities in a row, and an undo of the last on a cancel."""

import asyncio
import os
import sys
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

_MINUTE = timedelta(minutes=1)


@activity.defn
async def book(room: int) -> int:
    return room


@activity.defn
async def unbook(room: int) -> None:
    pass


@workflow.defn
class Rooms:
    @workflow.run
    async def run(self, count: int) -> None:
        for room in range(count):
            await workflow.execute_activity(book, room, start_to_close_timeout=_MINUTE)
        try:
            await workflow.sleep(timedelta(days=1))
        except asyncio.CancelledError:
            await workflow.execute_activity(unbook, count - 1, start_to_close_timeout=_MINUTE)
            raise


async def main() -> None:
    async with Worker(
        await Client.connect(os.environ["TEMPORAL_ADDRESS"]),
        task_queue=sys.argv[1],
        workflows=[Rooms],
        activities=[book, unbook],
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    ):
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
