"""`countermand gateway`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from countermand.cli import options, output

if TYPE_CHECKING:
    from countermand.client.client import Client
    from countermand.worker.discovery import Found

Host = Annotated[str, typer.Option(metavar="H", help="Any but loopback needs auth in the config.")]
Port = Annotated[
    int, typer.Option(metavar="P", min=0, max=65535, help="The gateway's. 0: a free one.")
]
HOST, PORT = "127.0.0.1", 8080
NEEDS_EXTRA = "the gateway needs the gateway extra: install countermand[gateway]"
NOTHING_TO_SERVE = "there is no delegation to serve; name its module, or set gateway.fanout: true"


def is_installed() -> bool:
    from importlib.util import find_spec

    return all(map(find_spec, ("a2a", "jwt", "sse_starlette", "starlette", "uvicorn")))


async def connect_lazily(found: "Found", task_queue: str | None, config: Path | None) -> "Client":
    """A server starts whether or not Temporal is up, and keeps no caller waiting if it is not."""
    from temporalio.service import RetryConfig

    from countermand.client.client import connect

    return await connect(
        task_queue=task_queue,
        config=config,
        lazy=True,
        retry_config=RetryConfig(max_elapsed_time_millis=2000),
        plugins=found.client_plugins,
    )


def gateway(
    modules: options.Modules = None,
    host: Host = HOST,
    port: Port = PORT,
    task_queue: options.TaskQueue = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Serve the delegations in these modules as A2A agents, MCP tools and chats."""

    async def main() -> int:
        import asyncio

        from countermand.model.errors import UsageError

        if not is_installed():
            raise UsageError(NEEDS_EXTRA)

        from countermand.gateway.app import BASE, Gateway, serving
        from countermand.worker import logs
        from countermand.worker.discovery import discover
        from countermand.worker.serve import on_signals

        logs.configure(json)
        found = discover(options.modules_or_default(modules))
        client = await connect_lazily(found, task_queue, config)
        app, stop = Gateway(client, found.delegations.values()), asyncio.Event()
        if not (names := sorted(app.delegations)):
            raise UsageError(NOTHING_TO_SERVE)
        with on_signals(stop.set):
            async with serving(app, host, port) as url:
                if json:
                    output.document({"url": url, "delegations": names}, indent=None)
                else:
                    output.say("\n".join(f"{url}{BASE}{name}" for name in names))
                await stop.wait()
        return output.OK

    output.execute(main())
