"""`countermand cancel` with a selector, and `countermand unblock`."""

import time
from typing import TYPE_CHECKING, Any

from countermand.cli import options, output
from countermand.model.text import plain

if TYPE_CHECKING:
    from countermand.addons.bulk.client import BulkReceipt
    from countermand.client.client import Client


async def cancel_all(client: "Client", json: bool, **arguments: Any) -> int:
    import asyncio

    from countermand.client.namespace import ask_workers
    from countermand.client.rpc import translated

    said_at = time.monotonic()

    def progress(settled: int, total: int) -> None:
        nonlocal said_at
        if settled == total or time.monotonic() - said_at > 1:
            said_at = time.monotonic()
            output.note(f"{settled} of {total} settled")

    async def warn_if_unserved() -> None:
        with translated(client.temporal):
            if await ask_workers(client.temporal, client.task_queue, "") is None:
                await output.warn_no_worker(
                    client, client.task_queue, "the cancel will take effect"
                )

    receipt, _ = await asyncio.gather(
        client.cancel_all(door="cli", progress=progress, **arguments),
        asyncio.sleep(0) if arguments["dry_run"] else warn_if_unserved(),
    )
    output.document(receipt) if json else _print(receipt)
    if arguments["dry_run"]:
        output.note(f"Nothing was sent. {len(receipt.runs)} would be cancelled.")
    elif not receipt.runs:
        output.note(f"no open run on the task queue {client.task_queue!r} matches")
    if arguments["block"] and not arguments["dry_run"]:
        output.note("The block is in force, until `countermand unblock` with the same selectors.")
    return _exit_code(receipt)


def _print(receipt: "BulkReceipt") -> None:
    from countermand.addons.bulk.client import Foreseen, Settled

    for run in receipt.runs:
        if isinstance(run, Settled):
            output.say(plain(f"{run.id}  {run.state}  {'clean' if run.clean else 'NOT CLEAN'}"))
        else:
            output.say(plain(f"{run.id}  {run.answer}"))
        if isinstance(run, Foreseen):
            output.print_forecast(run, "  ")


def _exit_code(receipt: "BulkReceipt") -> int:
    from countermand.addons.bulk.client import Settled

    if receipt.clean is False:
        return output.UNCLEAN
    late = (
        run.state != "canceled" if isinstance(run, Settled) else run.answer == "too-late"
        for run in receipt.runs
    )
    return output.TOO_LATE if any(late) else output.OK


def unblock(
    label: options.Label = None,
    delegation: options.Delegation = None,
    principal: options.Principal = None,
    agent: options.Agent = None,
    task_queue: options.TaskQueue = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Lift the block that `cancel --block` set with the same selectors."""

    async def main() -> int:
        labels, client = options.labels(label), await options.connect(config, task_queue)
        await client.unblock(labels=labels, delegation=delegation, principal=principal, agent=agent)
        output.document({"unblocked": True}) if json else output.say("unblocked")
        return output.OK

    output.execute(main())
