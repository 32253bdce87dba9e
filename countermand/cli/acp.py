"""`countermand acp`."""

from typing import Annotated

import typer

from countermand.cli import options, output


def acp(
    target: Annotated[str, typer.Argument(metavar="MODULE:NAME")],
    deadline: options.Deadline = None,
    grace: options.Grace = None,
    budget_usd: options.BudgetUsd = None,
    budget_tokens: options.BudgetTokens = None,
    task_queue: options.TaskQueue = None,
    config: options.ConfigFile = None,
    json: Annotated[bool, typer.Option("--json", help="Log as JSON, on stderr.")] = False,
) -> None:
    """Be an ACP agent on stdio. Each prompt starts this delegation, and the editor can cancel it.

    A worker does the work. When the editor leaves, its runs are cancelled.
    """

    async def main() -> int:
        import asyncio
        from importlib.util import find_spec

        from countermand.model.errors import UsageError

        if find_spec("acp") is None:
            raise UsageError("this command needs the acp extra: install countermand[acp]")

        from countermand.client.client import connect
        from countermand.gateway import stdio
        from countermand.gateway.acp.agent import Agent
        from countermand.gateway.acp.turn import Service
        from countermand.worker import logs
        from countermand.worker.discovery import find_delegation
        from countermand.worker.serve import on_signals

        logs.configure(json, level="warning")
        limits = options.limits(deadline, grace, budget_usd, budget_tokens)
        stop = asyncio.Event()
        async with stdio.streams() as streams:
            delegation, _ = find_delegation(target)
            client = await connect(config=config, task_queue=task_queue)
            with on_signals(stop.set):
                await Agent(Service(client, delegation, limits), *streams).serve(stop)
        return output.OK

    output.execute(main())
