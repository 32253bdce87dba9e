"""The commands that mend what a run left behind."""

from typing import Annotated

import typer

from countermand.cli import options, output
from countermand.model.text import plain


def retry(
    id: options.RunId,
    step: Annotated[
        str | None, typer.Argument(help="One failed or held undo. Default: all that failed.")
    ] = None,
    force: options.Force = False,
    by: options.By = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Run a failed undo again, and print the Outcome."""

    async def main() -> int:
        run = (await options.connect(config)).run(id)
        outcome = await run.retry(step, by=options.user(by), force=force)
        return output.report_repair(outcome, json)

    output.execute(main())


def resolve(
    id: options.RunId,
    name: Annotated[str, typer.Argument(help="The step or child, such as east/acme.")],
    note: Annotated[str, typer.Option(metavar="TEXT", help="What was done.")],
    by: options.By = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Record that a step or a child has been mended by hand."""

    async def main() -> int:
        run = (await options.connect(config)).run(id)
        return output.report_repair(await run.resolve(name, note, by=options.user(by)), json)

    output.execute(main())


def wind_down(
    id: options.RunId,
    by: options.By = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """End a stranded run, stop its agents and run its undos, without its delegation's code."""

    async def main() -> int:
        run = (await options.connect(config)).run(id)
        return output.report_repair(await run.wind_down(by=options.user(by)), json)

    output.execute(main())


def sweep(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the orphans.")] = False,
    task_queue: options.TaskQueue = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Wind down the runs that closed without settling, such as terminated ones."""

    async def main() -> int:
        client = await options.connect(config, task_queue)
        found = await client.sweep(dry_run=dry_run)
        if json:
            output.document({"orphans": found, "dry_run": dry_run})
        for run in () if json else found:
            output.say(plain(run))
        done = "would be wound down" if dry_run else "being wound down; see `countermand show ID`"
        output.note(f"{len(found)} orphaned, {done}" if found else "no new orphans")
        return output.OK

    output.execute(main())
