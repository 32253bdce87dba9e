"""Runs a command from a step, and sees to it that none of its processes outlives the attempt."""

import asyncio
import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from temporalio import activity
from temporalio.exceptions import ApplicationError

from countermand.agents.processes import worker_records
from countermand.agents.processes.tree import ProcessTree
from countermand.agents.secrets.scrubber import of_this_process
from countermand.agents.secrets.variables import gives_access
from countermand.model import names
from countermand.model.errors import UsageError

_OUTPUT_KEPT = 1024 * 1024
_ERRORS_KEPT = 16 * 1024
_HEARTBEAT = 0.5


async def run_command(
    command: Sequence[str],
    *,
    cwd: Path | str = ".",
    env: Mapping[str, str] | None = None,
    pass_env: Sequence[str] = (),
) -> "subprocess.CompletedProcess[bytes]":
    """Run `command`, then kill all that it started, daemons included. It has no input.

    It heartbeats, so a cancel or a time-out ends it, and so does the worker's death. The result
    has the last 1 MiB of its output, and the last 16 KiB of its errors.

    It gets `env`, or else the worker's variables less its secrets; and those named in `pass_env`.

    A secret is a variable that the config names as one, that looks random, or that has a word such
    as KEY or TOKEN in its name. The program is not sandboxed.
    """
    variables = _environment(env, pass_env)
    output, errors = bytearray(), bytearray()
    tree = ProcessTree(_keep(output, _OUTPUT_KEPT), _keep(errors, _ERRORS_KEPT))

    def has_ended() -> bool:
        return tree.error is not None or tree.exit is not None

    with tempfile.TemporaryDirectory() as record, contextlib.closing(tree):
        try:
            await tree.start(list(command), variables, str(cwd), Path(record))
            tree.close_input()
            while not (has_ended() or tree.unguarded):
                _heartbeat()
                await tree.until(has_ended, _HEARTBEAT)
        finally:
            if not await _end_despite_cancels(tree):
                why = f"the processes of {command[0]} were not seen to end"
                raise ApplicationError(why, type=names.OVERRAN, non_retryable=True)
        await tree.changes.until(lambda: tree.drained)
    if tree.exit is None:
        raise OSError(f"{command[0]} could not be started: {tree.error}")
    return subprocess.CompletedProcess(list(command), tree.exit, bytes(output), bytes(errors))


async def _end_despite_cancels(tree: ProcessTree) -> bool:
    while not tree.unguarded:
        with contextlib.suppress(asyncio.CancelledError):
            if await tree.end(after_sigkill=_HEARTBEAT):
                return True
        _heartbeat()
    return tree.gone or not tree.started


def _heartbeat() -> None:
    if activity.in_activity():
        activity.heartbeat()


def _environment(env: Mapping[str, str] | None, pass_env: Sequence[str]) -> dict[str, str]:
    if isinstance(pass_env, str):
        raise UsageError("run_command(): give pass_env as a list of names")
    if unset := [name for name in pass_env if name not in os.environ]:
        raise UsageError(f"run_command(): pass_env names {unset[0]}, which the worker lacks")
    if env is None:
        env = {
            name: value
            for name, value in os.environ.items()
            if not (gives_access(name, value) or of_this_process.holds_a_secret(value))
        }
    # By this, another worker can tell that the command has outlived its own.
    mark = {worker_records.VARIABLE: os.environ.get(worker_records.VARIABLE, "")}
    passed = {name: os.environ[name] for name in pass_env}
    return {**passed, **env, **(mark if activity.in_activity() else {})}


def _keep(kept: bytearray, size: int) -> Callable[[bytes], None]:
    def keep(data: bytes) -> None:
        kept.extend(data)
        del kept[:-size]

    return keep
