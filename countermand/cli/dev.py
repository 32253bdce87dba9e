"""`countermand dev`."""

from pathlib import Path
from typing import Annotated

import typer

from countermand.cli import options, output


def dev(
    modules: options.Modules = None,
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
    """Run a local Temporal, kept on disk, with its UI and a worker."""

    async def main() -> int:
        from countermand.client.client import connect
        from countermand.runtime import logs
        from countermand.runtime.discovery import discover
        from countermand.runtime.local import local_temporal
        from countermand.runtime.worker import work
        from countermand.settings.config import load

        logs.configure(json)
        sources, settings = options.modules_or_default(modules), load(config)
        patience = options.duration("--drain", drain)
        settings.check_agents()
        discover(sources)
        database = data / "temporal.db"
        async with local_temporal(port=temporal_port, ui_port=ui_port, database=database) as server:
            client = await connect(await server.connect(), task_queue=task_queue, config=settings)

            def ready(delegations: list[str]) -> None:
                up = {"temporal": server.address, "ui": server.ui, "delegations": delegations}
                if json:
                    output.document(up, indent=None)
                else:
                    output.say(f"Temporal     {server.address}\nUI           {server.ui}")
                    output.say(f"Delegations  {', '.join(delegations) or 'none'}")

            await work(client, sources, patience, ready)
        return output.OK

    output.execute(main())
