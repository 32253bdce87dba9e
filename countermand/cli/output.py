"""What commands print, where they print it, and their exit codes."""

import contextlib
import json
import sys
from collections.abc import Coroutine, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from countermand.model.text import plain

if TYPE_CHECKING:
    from countermand.client.client import Client
    from countermand.model.errors import CountermandError
    from countermand.model.outcome import Outcome
    from countermand.model.views.forecast import Forecast

OK, FAILED, USAGE, UNCLEAN, TOO_LATE = range(5)


def execute(command: Coroutine[Any, Any, int]) -> NoReturn:
    """Run a command. While it runs, a stray `print` in the user's code goes to stderr."""
    import asyncio

    with contextlib.redirect_stdout(sys.stderr):
        code = asyncio.run(command)
    raise typer.Exit(code)


@contextlib.contextmanager
def if_interrupted(text: str) -> Iterator[None]:
    """Say what becomes of the work, if Ctrl-C ends the wait for it."""
    import asyncio

    try:
        yield
    except asyncio.CancelledError:
        note(f"Stopped waiting. {text}")
        raise


def say(text: str) -> None:
    """A line of the command's result."""
    print(text, file=sys.__stdout__, flush=True)


def note(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def document(value: Any, indent: int | None = 2) -> None:
    from pydantic_core import to_jsonable_python

    say(json.dumps(to_jsonable_python(value, inf_nan_mode="null"), indent=indent))


def fail(error: "CountermandError", as_json: bool) -> int:
    from countermand.model.errors import TooLate, UnknownRun, UsageError

    note(f"error: {error}")
    if as_json:
        document({"error": str(error)}, indent=None)
    if isinstance(error, TooLate):
        return TOO_LATE
    return USAGE if isinstance(error, UsageError) and not isinstance(error, UnknownRun) else FAILED


def report(outcome: "Outcome", as_json: bool, cancelled: bool = False, advise: bool = True) -> int:
    """Print an Outcome and give its exit code. `cancelled` says that this command sent a cancel."""
    from countermand.cli import advice

    if as_json:
        document(outcome.model_dump(mode="json"))
    else:
        from countermand.cli import render

        render.print_outcome(outcome)
    for line in advice.next_steps(outcome) if advise else ():
        note(line) if as_json else say(plain(line))
    return exit_code(outcome, cancelled)


def report_repair(outcome: "Outcome", as_json: bool) -> int:
    """A repair or an undo has succeeded once the run is clean, even if the run itself failed."""
    code = report(outcome, as_json)
    return OK if code == FAILED else code


def foresee(forecast: "Forecast", as_json: bool, order: str) -> int:
    """Print a dry run's result, and give the exit code that the order would have."""
    if as_json:
        document(forecast)
    else:
        say(f"Nothing was sent. {order} now would be: {forecast.answer}")
        print_forecast(forecast)
    return TOO_LATE if forecast.answer == "too-late" else OK


def print_forecast(forecast: "Forecast", indent: str = "") -> None:
    lists = {
        "stop": forecast.stop,
        "wait for": forecast.wait_for,
        "undo": forecast.undo,
        "keep": forecast.keep,
        "reuse": forecast.reuse,
        "leave": [f"{each.name} ({each.why})" for each in forecast.leave],
    }
    for verb, names in lists.items():
        for name in names:
            say(plain(f"{indent}{verb:<10}{name}"))


def exit_code(outcome: "Outcome", cancelled: bool = False) -> int:
    if outcome.clean is False:
        return UNCLEAN
    if cancelled and outcome.state in ("completed", "failed"):
        return TOO_LATE
    return FAILED if outcome.state == "failed" else OK


async def warn_no_worker(client: "Client", task_queue: str, what: str) -> None:
    from countermand.client import versions
    from countermand.client.rpc import translated

    with translated(client.temporal):
        why = (await versions.routing(client.temporal, task_queue)).why_unserved()
    if why is not None:
        note(f"warning: {what} once it has a worker, but {why}")
        return
    note(
        f"warning: no worker is polling the task queue {task_queue!r}; {what} "
        "once `countermand worker` is up"
    )


async def warn_if_unserved(client: "Client", id: str, what: str, closed_too: bool = False) -> None:
    from countermand.client import versions
    from countermand.client.namespace import ask_workers
    from countermand.client.rpc import translated

    with translated(client.temporal, id):
        run = await client.temporal.get_workflow_handle(id).describe()
        needs_one = closed_too or run.close_time is None
        if needs_one and await ask_workers(client.temporal, run.task_queue, "") is None:
            await warn_no_worker(client, run.task_queue, what)
        elif run.close_time is None and (gone := await versions.lost_by(client.temporal, run)):
            note(
                f"warning: {id} is pinned to the version {versions.name_of(gone)}, which has "
                f"no worker; see `countermand show {id}`"
            )
