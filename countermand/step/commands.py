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
    """
    variables = _environment(env, pass_env)
    output, errors, changed = bytearray(), bytearray(), asyncio.Event()

    async def until(condition: Callable[[], object]) -> None:
        while not (condition() or tree.unguarded):
            if activity.in_activity():
                activity.heartbeat()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), _HEARTBEAT)
            changed.clear()

    tree = ProcessTree(_keep(output, _OUTPUT_KEPT), _keep(errors, _ERRORS_KEPT), changed.set)
    with tempfile.TemporaryDirectory() as receipts, contextlib.closing(tree):
        try:
            await tree.start(list(command), variables, str(cwd), Path(receipts))
            tree.close_input()
            await until(lambda: tree.error or tree.exit is not None)
        finally:
            tree.kill()
            while tree.started and not tree.unguarded:
                with contextlib.suppress(asyncio.CancelledError):
                    await until(lambda: False)
            if tree.started and not tree.gone:
                why = f"the processes of {command[0]} were not seen to end"
                raise ApplicationError(why, type=names.OVERRAN, non_retryable=True)
        while not tree.drained:
            await changed.wait()
            changed.clear()
    if tree.exit is None:
        raise OSError(f"{command[0]} could not be started: {tree.error}")
    return subprocess.CompletedProcess(list(command), tree.exit, bytes(output), bytes(errors))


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
    return {**{name: os.environ[name] for name in pass_env}, **env}


def _keep(kept: bytearray, size: int) -> Callable[[bytes], None]:
    def keep(data: bytes) -> None:
        kept.extend(data)
        del kept[:-size]

    return keep
