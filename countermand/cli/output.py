"""What commands print, where they print it, and their exit codes."""

import json
import sys
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from countermand.model.text import plain

if TYPE_CHECKING:
    from countermand.model.errors import CountermandError
    from countermand.model.outcome import Outcome

OK, FAILED, USAGE, UNCLEAN, TOO_LATE = range(5)


def execute(command: Coroutine[Any, Any, int]) -> NoReturn:
    """Run a command. While it runs, a stray `print` in the user's code goes to stderr."""
    import asyncio
    import contextlib

    with contextlib.redirect_stdout(sys.stderr):
        code = asyncio.run(command)
    raise typer.Exit(code)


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


def exit_code(outcome: "Outcome", cancelled: bool = False) -> int:
    if outcome.clean is False:
        return UNCLEAN
    if cancelled and outcome.state in ("completed", "failed"):
        return TOO_LATE
    return FAILED if outcome.state == "failed" else OK


def warn_no_worker(task_queue: str, what: str) -> None:
    note(
        f"warning: no worker is polling the task queue {task_queue!r}; {what} "
        "once `countermand worker` is up"
    )
