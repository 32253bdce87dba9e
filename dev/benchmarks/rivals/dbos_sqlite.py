"""DBOS on SQLite. A cancelled DBOS workflow can run no more steps, so the cancel is a message."""

import asyncio
import sys

from dbos import DBOS

from dev.benchmarks.rivals import a2a
from dev.benchmarks.rivals.piped import Cancel, obey
from dev.benchmarks.shapes import Node

POLL = 0.01


@DBOS.step()
async def send_all(count: int) -> list[str]:
    return await a2a.send_all(count)


@DBOS.step()
async def cancel_all(task_ids: list[str]) -> None:
    await a2a.cancel_all(task_ids)


@DBOS.workflow()
async def fan(tree: Node) -> None:
    children = [await DBOS.start_workflow_async(fan, child) for child in tree["children"]]
    task_ids = await send_all(tree["agents"])
    await DBOS.recv_async("cancel", timeout_seconds=3600)
    for child in children:
        await DBOS.send_async(child.workflow_id, True, "cancel")
    if task_ids:
        await cancel_all(task_ids)
    for child in children:
        await child.get_result(polling_interval_sec=POLL)


async def start(tree: Node) -> Cancel:
    root = await DBOS.start_workflow_async(fan, tree)

    async def cancel() -> None:
        await DBOS.send_async(root.workflow_id, True, "cancel")
        await root.get_result(polling_interval_sec=POLL)

    return cancel


async def main() -> None:
    DBOS(
        config={
            "name": "bench",
            "system_database_url": f"sqlite:///{sys.argv[1]}",
            "notification_listener_polling_interval_sec": POLL,
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    DBOS.launch()
    await obey(start)


if __name__ == "__main__":
    asyncio.run(main())
