"""`countermand mcp`."""

from typing import Annotated

import typer

from countermand.cli import options, output

Wait = Annotated[
    str | None,
    typer.Option(
        metavar="D",
        help="How long a call waits before it gives the run's id. Default: gateway.mcp_wait, 30s.",
    ),
]


def mcp(
    modules: options.Modules = None,
    wait: Wait = None,
    deadline: options.Deadline = None,
    grace: options.Grace = None,
    budget_usd: options.BudgetUsd = None,
    budget_tokens: options.BudgetTokens = None,
    task_queue: options.TaskQueue = None,
    config: options.ConfigFile = None,
    json: Annotated[bool, typer.Option("--json", help="Log as JSON, on stderr.")] = False,
) -> None:
    """Serve the delegations in these modules as MCP tools, on stdio. Workers run them.

    When the host cancels a call, or leaves during one, its run is cancelled.
    """

    async def main() -> int:
        import asyncio
        import sys

        from countermand.gateway.mcp import NEEDS_EXTRA, is_installed
        from countermand.model.errors import UsageError

        if not is_installed():
            raise UsageError(NEEDS_EXTRA)

        from countermand.cli import gateway
        from countermand.gateway import stdio
        from countermand.gateway.delegations import offered
        from countermand.gateway.mcp.server import ToolServer
        from countermand.gateway.mcp.stdio import serve
        from countermand.worker import logs
        from countermand.worker.discovery import discover
        from countermand.worker.serve import on_signals

        logs.configure(json, level="warning")
        limits = options.limits(deadline, grace, budget_usd, budget_tokens)
        given = None if wait is None else options.duration("--wait", wait)
        stop = asyncio.Event()
        async with stdio.streams(longest_line=sys.maxsize) as streams:
            found = discover(options.modules_or_default(modules))
            client = await gateway.connect_lazily(found, task_queue, config)
            settings = client.config.gateway
            if not (delegations := offered(found.delegations.values(), settings)):
                raise UsageError(gateway.NOTHING_TO_SERVE)
            seconds = settings.mcp_wait if given is None else given
            with on_signals(stop.set):
                await serve(ToolServer(client, delegations, seconds, limits), *streams, stop)
        return output.OK

    output.execute(main())
