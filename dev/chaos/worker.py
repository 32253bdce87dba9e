"""A worker for the chaos run. Its argument, if it has one, names a bug to put in."""

import asyncio
import errno
import gc
import importlib
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from countermand.addons.feed.client import FeedReader
from countermand.model import limits
from countermand.settings.store import Folder
from countermand.worker import logs
from countermand.worker.serve import connect_for, serve_until_stopped
from dev.chaos.bugs import BUGS
from dev.chaos.program import adapter, delegations, effects, loops

DEAD_FEED, FULL_STORE = "feed-is-dead", "store-is-full"
"""While a file of this name is beside the config, every worker has that fault."""
_DRAIN = 3
_STORE_WAIT = 30
"""Few workers here live for as long as one would wait for a missing file."""


def _obey_switches(folder: Path) -> None:
    read, write = FeedReader.read, Folder._write

    async def read_unless_dead(*arguments: Any, **named: Any) -> AsyncIterator[Any]:
        async for entry in read(*arguments, **named):
            if not (folder / DEAD_FEED).exists():
                yield entry

    def write_unless_full(*arguments: Any) -> None:
        if (folder / FULL_STORE).exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    patch.object(FeedReader, "read", read_unless_dead).start()
    patch.object(Folder, "_write", write_unless_full).start()


def _loops() -> list[ModuleType]:
    os.environ["OPENAI_API_KEY"] = str(os.getpid())  # So the model knows whose request it has.
    names = os.environ["FRAMEWORKS"].split()
    gc.disable()  # Collecting would slow these long imports further.
    modules = [importlib.import_module(f"{loops.__name__}.{name}") for name in names]
    gc.enable()
    return modules


async def main(bugs: list[str]) -> None:
    logs.configure()
    limits.STORE_WAIT = _STORE_WAIT
    sources = [delegations, adapter, effects, *_loops()]
    client = await connect_for(sources, None, None)
    _obey_switches(Path(os.environ["COUNTERMAND_CONFIG"]).parent)
    for bug in bugs:
        BUGS[bug].put_in()
    await serve_until_stopped(client, sources, _DRAIN, ready=lambda _: print("up", flush=True))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
