"""`countermand undo`, `resume` and `rewind`."""

from collections.abc import Awaitable
from shlex import quote
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from countermand.cli import options, output
from countermand.model.text import plain

if TYPE_CHECKING:
    from countermand.client.client import Client
    from countermand.model.outcome import Outcome

T = TypeVar("T")
_PATIENCE = 1.0
"""Most refusals have come by then, and need no word about workers."""


def undo(
    id: options.RunId,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Steps or children. Default: all that stands."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be undone, kept and left.")
    ] = False,
    force: options.Force = False,
    by: options.By = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Undo what still stands of a settled run, and print the Outcome."""

    async def main() -> int:
        client = await options.connect(config)
        run, named = client.run(id), names or []
        if dry_run:
            forecast = await _served(client, id, run.forecast_undo(*named, force=force))
            return output.foresee(forecast, json, "An undo")
        with output.if_interrupted(_goes_on(id)):
            order = run.undo(*named, by=options.user(by), force=force)
            outcome = await _served(client, id, order)
        return output.report_repair(outcome, json)

    output.execute(main())


def resume(
    id: options.RunId,
    new_id: Annotated[
        str | None, typer.Option("--id", metavar="NEW", help="Default: ID-resumed.")
    ] = None,
    input: options.Input = None,
    budget_usd: Annotated[
        str | None,
        typer.Option("--budget", "--budget-usd", metavar="N", help="In USD, with what was spent."),
    ] = None,
    budget_tokens: Annotated[int | None, typer.Option(metavar="N", help="In tokens.")] = None,
    deadline: options.Deadline = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait, and print its Outcome.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what could be reused, and what is left.")
    ] = False,
    force: options.Force = False,
    by: options.By = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Start a run that goes on from a stopped one, and print its id.

    It reuses the work that still stands. It has the old run's input and options, but for those
    given here.
    """

    async def main() -> int:
        from countermand.client.rpc import translated

        seconds = None if deadline is None else options.duration("--deadline", deadline)
        client = await options.connect(config)
        run, old = client.run(id), await _shown(client, id)
        changes: dict[str, Any] = {
            "id": new_id,
            "deadline": seconds,
            "budget": options.budget(budget_usd, budget_tokens),
        }
        if input is not None and old is not None:
            with translated(client.temporal, id):
                queue = (await client.temporal.get_workflow_handle(id).describe()).task_queue
            changes["input"] = await options.input_for(client, queue, old.delegation, input)
        if old is not None and old.resumed_by:
            output.note(f"{id} has already been resumed, as {old.resumed_by}; this changes nothing")
        if dry_run:
            forecast = await _served(client, id, run.forecast_resume(**changes, force=force))
            if forecast.reuse:
                output.note("What the new run does not ask for again is undone instead.")
            return output.foresee(forecast, json, "A resume")
        with output.if_interrupted(_goes_on(id)):
            new = await _served(client, id, run.resume(**changes, by=options.user(by), force=force))
        if not wait:
            started = {"id": new.id, "resumed_from": id}
            output.document(started) if json else output.say(plain(new.id))
            return output.OK
        with output.if_interrupted(f"The run goes on: countermand show {quote(new.id)}"):
            output.note(f"Resumed as {new.id}")
            outcome = await new.outcome()
        return output.report(outcome, json)

    output.execute(main())


def rewind(
    conversation: Annotated[str, typer.Argument(help="Its key.")],
    to: Annotated[str, typer.Option(metavar="RUN", help="The earliest run to take back.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be undone and left.")
    ] = False,
    by: options.By = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Undo a run and all later ones in its conversation, and take them out of the history."""

    async def main() -> int:
        client = await options.connect(config)
        order = client.rewind(conversation, to=to, by=options.user(by), dry_run=dry_run)
        with output.if_interrupted(_goes_on(to)):
            done = await _served(client, to, order)
        if json:
            output.document(done)
        elif done.answer == "already-rewound":
            output.say(plain(f"{to} has been rewound already; this changes nothing."))
        else:
            output.say("Nothing was sent. A rewind now would:" if dry_run else "Rewound:")
            left = [f"{each.name} ({each.why})" for each in done.leave]
            for verb, names in {"take out": done.runs, "undo": done.undo, "leave": left}.items():
                for name in names:
                    output.say(plain(f"{verb:<10}{name}"))
        if done.stopped_at is not None:
            output.note(
                f"It stopped at a run that is not clean: countermand show {quote(done.stopped_at)}"
                "\nOnce that is mended, rewind again."
            )
        return output.UNCLEAN if done.clean is False else output.OK

    output.execute(main())


def _goes_on(id: str) -> str:
    return f"Once sent, the order goes on, and it is safe to repeat: countermand show {quote(id)}"


async def _served(client: "Client", id: str, order: Awaitable[T]) -> T:
    """Wait for an order, or for the earlier ones that a dry run must see the end of."""
    import asyncio
    import contextlib

    from countermand.model.errors import CountermandError

    async def warn() -> None:
        await asyncio.sleep(_PATIENCE)
        with contextlib.suppress(CountermandError):  # The order meets the same fault, and says so.
            await output.warn_if_unserved(client, id, "orders will be carried out", closed_too=True)

    warning = asyncio.ensure_future(warn())
    try:
        return await order
    finally:
        warning.cancel()


async def _shown(client: "Client", id: str) -> "Outcome | None":
    """None for an unknown run, of which the order has more to say."""
    from countermand.client.history.outcomes import but_for_its_result
    from countermand.model.errors import UnknownRun

    try:
        return await but_for_its_result(client.run(id).show())
    except UnknownRun:
        return None
