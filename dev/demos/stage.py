"""What every demo needs: a local Temporal, and `worker.py` in a process of its own."""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import countermand
from countermand.cli import live, render
from countermand.testing import local_temporal
from countermand.worker import logs

ROOT = Path(__file__).parents[2]


@dataclass
class Stage:
    client: countermand.Client
    folder: Path


@contextlib.asynccontextmanager
async def stage(agents: dict[str, Any], *modules: str, **environment: str) -> AsyncIterator[Stage]:
    """With `modules`, the worker serves those instead."""
    program = ("-m", "countermand", "worker", *modules) if modules else ("worker.py",)
    logs.configure(level="error")
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "countermand.yaml")
        config.write_text(json.dumps({"agents": agents, "store": {"folder": "store"}}))
        async with local_temporal() as temporal:
            print(f"Temporal's UI is at {temporal.ui} while this runs.\n", flush=True)
            # Whatever Temporal the user has configured, a demo keeps to its own.
            foreign = ("TEMPORAL_", "COUNTERMAND_")
            inherited = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
            own = {
                "TEMPORAL_ADDRESS": temporal.address,
                "TEMPORAL_CONFIG_FILE": os.devnull,
                "COUNTERMAND_CONFIG": str(config),
                "COUNTERMAND_LOG_LEVEL": "error",
            }
            worker = await asyncio.create_subprocess_exec(
                sys.executable, *program, cwd=ROOT, env=inherited | own | environment
            )
            try:
                client = await countermand.connect(
                    await temporal.connect(), task_queue="countermand", config=config
                )
                yield Stage(client, Path(scratch))
            finally:
                with contextlib.suppress(ProcessLookupError):
                    worker.terminate()
                await worker.wait()


async def watch(run: countermand.Run, *meanwhile: Awaitable[object]) -> countermand.Outcome:
    """Show the run as it goes, then its Outcome."""
    following = live.follow(run.id, run.events())
    outcome, _ = await asyncio.gather(following, asyncio.gather(*meanwhile))
    print(flush=True)
    render.print_outcome(outcome)
    print()
    return outcome


def perform(demo: Callable[[], Awaitable[bool]], seconds: float = 120) -> None:
    async def main() -> bool:
        async with asyncio.timeout(seconds):
            return await demo()

    try:
        sys.exit(0 if asyncio.run(main()) else 1)
    except countermand.CountermandError as error:
        sys.exit(f"error: {error}")
    except TimeoutError:
        sys.exit(f"error: the demo did not end within {seconds:.0f} s")
