"""Restate. Its own cancel goes down the tree of calls, and each handler then tells its agents.

`python -m dev.benchmarks.rivals.restate_handlers PORT` serves it.
"""

import asyncio
import sys

import restate

from dev.benchmarks.rivals import a2a

service = restate.Service("Fan")


@service.handler()
async def run(ctx: restate.Context, tree: dict) -> None:
    children = [ctx.service_call(run, child) for child in tree["children"]]
    task_ids: list[str] = []
    try:
        if tree["agents"]:
            task_ids = await ctx.run_typed("send", a2a.send_all, count=tree["agents"])
        _, finished = ctx.awakeable()  # For the agents' push notifications to resolve.
        await restate.gather(finished, *children)
    except restate.TerminalError:
        if task_ids:
            await ctx.run_typed("cancel", a2a.cancel_all, task_ids=task_ids)
        await restate.gather(*children)
        raise


if __name__ == "__main__":
    print("ready", flush=True)
    sys.stdout = sys.stderr  # Its server logs each request there, and nobody reads the pipe.
    asyncio.run(restate.serve(restate.app([service]), host="127.0.0.1", port=int(sys.argv[1])))
