"""The arguments and options that commands share, and how their values are read."""

import contextlib
import gc
import getpass
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from countermand.cli import output

if TYPE_CHECKING:
    from countermand.client.client import Client
    from countermand.model.messages import Options
    from countermand.settings.documents import Document

Force = Annotated[bool, typer.Option("--force", help="Even if a newer run may have built on it.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON on stdout, and all else on stderr.")]
ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", help="Default: $COUNTERMAND_CONFIG, or ./countermand.yaml."),
]
TaskQueue = Annotated[
    str | None, typer.Option(help="Default: $COUNTERMAND_TASK_QUEUE, or countermand.")
]
RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id.")]
NewId = Annotated[str | None, typer.Option("--id", help="An id for the run. Default: a new one.")]
Modules = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[MODULE]...",
        help="Modules or packages. Default: workflows, activities and compensations, if present.",
    ),
]
Input = Annotated[
    str | None,
    typer.Option("--input", metavar="JSON", help="JSON, or @FILE in JSON or YAML (@- is stdin)."),
]
Deadline = Annotated[str | None, typer.Option(metavar="D", help="Cancel it after this long.")]
Grace = Annotated[str | None, typer.Option(metavar="D", help="How long children get to stop.")]
BudgetUsd = Annotated[str | None, typer.Option(metavar="N", help="Cancel it past this cost.")]
BudgetTokens = Annotated[int | None, typer.Option(metavar="N", help="Or past this many tokens.")]
Drain = Annotated[
    str, typer.Option(metavar="D", help="How long steps in flight get to end after SIGTERM.")
]
Label = Annotated[
    list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="May be repeated.")
]
Delegation = Annotated[str | None, typer.Option(metavar="NAME", help="Runs of this delegation.")]
Principal = Annotated[
    str | None, typer.Option(metavar="WHO", help="Runs that this caller started.")
]
Agent = Annotated[
    str | None, typer.Option(metavar="NAME", help="Runs with a live task on this agent.")
]
By = Annotated[str | None, typer.Option(metavar="WHO", help="Who asks. Default: your user name.")]


async def connect(config: Path | None, task_queue: str | None = None) -> "Client":
    from countermand.client.client import connect
    from countermand.worker import logs

    gc.freeze()  # Or Python would collect all that was imported, as it exits.
    logs.configure_for_a_client()
    return await connect(config=config, task_queue=task_queue)


def modules_or_default(modules: list[str] | None) -> list[str]:
    usual = ("workflows", "activities", "compensations")
    found = modules or [n for n in usual if Path(n).is_dir() or Path(f"{n}.py").is_file()]
    if not found:
        output.note(
            "warning: no MODULE was named, and this folder has no workflows, activities or "
            "compensations; only the built-in fanout is known"
        )
    return found


def make_folder(option: str, folder: Path) -> None:
    """Make a folder that will be written to, before any work depends on it."""
    from countermand.model.errors import UsageError

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"{option}: cannot use {folder} as a folder: {why}") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"{option}: cannot write to {folder}; choose another folder")


@contextlib.contextmanager
def checking_input(text: str | None) -> Iterator[None]:
    """If an input is refused and `--input` was left out, say so."""
    from countermand.model.errors import UsageError

    try:
        yield
    except UsageError as error:
        if text is None and str(error).startswith("invalid input"):
            raise UsageError(f"{error}; no --input was given") from None
        raise


def user(by: str | None) -> str | None:
    try:
        return by or getpass.getuser()
    except (KeyError, OSError):
        return None


def labels(pairs: list[str] | None) -> dict[str, str]:
    from countermand.model.errors import UsageError

    found: dict[str, str] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise UsageError(f"--label {pair!r}: write it as KEY=VALUE")
        if found.setdefault(key, value) != value:
            raise UsageError(f"--label {key} is given two values, and a run has only one")
    return found


def budget(usd: str | None, tokens: int | None) -> Any:
    return None if usd is None and tokens is None else {"usd": usd, "tokens": tokens}


def limits(
    deadline: str | None, grace: str | None, usd: str | None, tokens: int | None
) -> "Options":
    """For every run that a server on stdio starts."""
    from countermand.model.errors import UsageError, describe
    from countermand.model.messages import Options

    given = {
        "deadline": deadline and duration("--deadline", deadline),
        "grace": grace and duration("--grace", grace),
        "budget": budget(usd, tokens),
    }
    try:
        return Options.model_validate(given)
    except ValueError as error:
        raise UsageError(describe(error)) from None


def duration(option: str, text: str) -> float:
    from countermand.model.errors import UsageError
    from countermand.model.inputs.durations import seconds

    try:
        return seconds(text)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None


def read_input(text: str | None, shape: Any = None) -> Any:
    """The value of `--input`. If it must be a `shape`, a fault in a file is given its line."""
    from countermand.model.errors import UsageError
    from countermand.model.inputs.keys import unknown_key

    if text is None:
        return None
    if text.startswith("@"):
        return input_document(text).as_input(shape)
    value = input_document(text).value
    if unknown := shape and unknown_key(shape, value):
        raise UsageError(f"--input: {'.'.join(map(str, unknown[0]))}: {unknown[1]}")
    return value


async def input_for(client: "Client", task_queue: str, delegation: str, text: str | None) -> Any:
    """The value of `--input`, unless a worker says that the delegation has no use for a key."""
    from countermand.builtin.fanout.job import Job
    from countermand.client.namespace import unknown_key
    from countermand.model.errors import UsageError

    value = read_input(text, Job if delegation == "fanout" else None)
    if value and (fault := await unknown_key(client.temporal, task_queue, delegation, value)):
        raise UsageError(f"--input: {fault}")
    return value


def input_document(text: str) -> "Document":
    from countermand.model.errors import UsageError
    from countermand.settings.documents import Document

    if text == "@-":
        return Document("stdin", sys.stdin.buffer.read())
    if text.startswith("@"):
        return Document.read(Path(os.path.expanduser(text[1:])))
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"--input is not JSON ({error}); put text in double quotes, or give a file as @FILE"
        ) from None
    return Document("--input", os.fsencode(text))
