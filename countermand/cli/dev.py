"""`countermand dev`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from countermand.cli import gateway, options, output


def dev(
    modules: options.Modules = None,
    host: gateway.Host = gateway.HOST,
    port: gateway.Port = gateway.PORT,
    temporal_port: Annotated[int, typer.Option(min=0, max=65535, help="0: a free one.")] = 7233,
    ui_port: Annotated[int, typer.Option(min=0, max=65535)] = 8233,
    data: Annotated[
        Path, typer.Option(metavar="DIR", help="Where Temporal keeps its database.")
    ] = Path(".countermand"),
    drain: options.Drain = "5s",
    task_queue: options.TaskQueue = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Run a local Temporal, kept on disk, with its UI, a worker and the gateway."""

    async def main() -> int:
        from countermand.addons.webhooks import key as webhook_key
        from countermand.ops.local_server import local_temporal
        from countermand.settings.config import load
        from countermand.worker import logs
        from countermand.worker.discovery import discover
        from countermand.worker.serve import connect_for, serve_until_stopped

        logs.configure(json)
        sources, settings = options.modules_or_default(modules), load(config)
        patience = options.duration("--drain", drain)
        settings.check_agents()
        found = discover(sources)
        options.make_folder("--data", data)
        webhook_key.keep_in(data / "webhook.key", settings)
        database = data / "temporal.db"
        async with (
            local_temporal(port=temporal_port, ui_port=ui_port, database=database) as server,
            contextlib.AsyncExitStack() as stack,
        ):
            client = await connect_for(sources, task_queue, settings, server.connect)
            url = None
            if gateway.is_installed():
                from countermand.gateway.app import Gateway, serving

                app = Gateway(client, found.delegations.values())
                url = await stack.enter_async_context(serving(app, host, port))
            else:
                output.note(f"warning: {gateway.NEEDS_EXTRA}")

            def ready(delegations: list[str]) -> None:
                up = {"temporal": server.address, "ui": server.ui, "gateway": url}
                if json:
                    output.document(up | {"delegations": delegations}, indent=None)
                    return
                output.say(f"Temporal     {server.address}\nUI           {server.ui}")
                if url:
                    output.say(f"Gateway      {url}/a2a/agents/NAME")
                output.say(f"Delegations  {', '.join(delegations) or 'none'}")

            await serve_until_stopped(client, sources, patience, ready)
        return output.OK

    output.execute(main())
