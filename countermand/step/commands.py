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
from countermand.model import names

_OUTPUT_KEPT = 1024 * 1024
_HEARTBEAT = 0.5


async def run_command(
    command: Sequence[str], *, cwd: Path | str = ".", env: Mapping[str, str] | None = None
) -> "subprocess.CompletedProcess[bytes]":
    """Run `command`, then kill all that it started, daemons included. It has no input.

    It heartbeats, so a cancel or a time-out ends it, and so does the worker's death. The result
    has the last 1 MiB of its output, and the last 16 KiB of its errors.
    """
    output, changed = bytearray(), asyncio.Event()

    def keep(data: bytes) -> None:
        output.extend(data)
        del output[:-_OUTPUT_KEPT]

    async def until(condition: Callable[[], object]) -> None:
        while not (condition() or tree.unguarded):
            if activity.in_activity():
                activity.heartbeat()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), _HEARTBEAT)
            changed.clear()

    tree = ProcessTree(keep, changed.set)
    with tempfile.TemporaryDirectory() as receipts, contextlib.closing(tree):
        try:
            variables = dict(os.environ if env is None else env)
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
    return subprocess.CompletedProcess(list(command), tree.exit, bytes(output), tree.stderr)
