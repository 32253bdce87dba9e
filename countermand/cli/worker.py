"""`countermand worker`."""

from typing import Annotated

import typer

from countermand.cli import options, output


def worker(
    modules: options.Modules = None,
    drain: options.Drain = "30s",
    slots: Annotated[int, typer.Option(min=1, help="Steps and undos at once.")] = 100,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="IP:PORT", envvar="COUNTERMAND_METRICS", help="Serve Prometheus here."
        ),
    ] = None,
    deployment_name: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            envvar="TEMPORAL_DEPLOYMENT_NAME",
            help="With --build-id, turns Worker Versioning on.",
        ),
    ] = None,
    build_id: Annotated[
        str | None,
        typer.Option(metavar="ID", envvar="TEMPORAL_WORKER_BUILD_ID", help="This code's version."),
    ] = None,
    versioning_behavior: Annotated[
        str | None,
        typer.Option(
            metavar="BEHAVIOR",
            envvar="COUNTERMAND_VERSIONING_BEHAVIOR",
            help="For delegations that name none: pinned (the default) or auto-upgrade.",
        ),
    ] = None,
    task_queue: options.TaskQueue = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Serve the delegations and activities in these modules. SIGTERM drains it."""

    async def main() -> int:
        from countermand.settings.config import load
        from countermand.worker import logs, versioning
        from countermand.worker.serve import connect_for, serve_until_stopped

        logs.configure(json, metrics=metrics)
        sources, settings = options.modules_or_default(modules), load(config)
        patience = options.duration("--drain", drain)
        deployment = versioning.deployment(deployment_name, build_id, versioning_behavior)
        settings.check_agents()
        client = await connect_for(sources, task_queue, settings)

        def ready(delegations: list[str]) -> None:
            if json:
                output.document({"task_queue": client.task_queue, "delegations": delegations}, None)

        await serve_until_stopped(
            client,
            sources,
            patience,
            ready,
            max_concurrent_activities=slots,
            deployment_config=deployment,
        )
        return output.OK

    output.execute(main())
