"""The list of commands."""

from typing import Annotated

import typer

from countermand.cli import (
    acp,
    bulk,
    decisions,
    dev,
    gateway,
    init,
    mcp,
    operations,
    probe,
    repairs,
    replay,
    run,
    runs,
    store,
    worker,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("countermand"))
        raise typer.Exit


@app.callback()
def countermand(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run multi-agent delegations as durable sagas, and cancel them cleanly.

    Temporal is found by TEMPORAL_ADDRESS and its siblings. Exit codes: 0 done and clean, 1 failed,
    2 usage, 3 settled but not clean, 4 too late.
    """


for command in (
    init.init,
    run.run,
    dev.dev,
    worker.worker,
    gateway.gateway,
    acp.acp,
    mcp.mcp,
    runs.start,
    runs.cancel,
    decisions.undo,
    decisions.resume,
    decisions.rewind,
    bulk.unblock,
    runs.show,
    runs.watch,
    runs.answer,
    runs.artifacts,
    operations.ls,
    operations.audit,
    repairs.retry,
    repairs.resolve,
    repairs.wind_down,
    repairs.sweep,
    store.clean_store,
    operations.doctor,
    probe.probe,
    replay.replay,
):
    app.command()(command)
