"""A server that is a process of ours. Its exit shows that its calls have stopped."""

import asyncio
import os
import shutil
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from mcp import types
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.processes.exit_records import ExitRecord
from countermand.agents.processes.pipes import LastWords, LineSplitter, read_line
from countermand.agents.processes.tree import ProcessTree
from countermand.agents.runtime.json_values import Json
from countermand.agents.secrets.scrubber import Scrubber
from countermand.model.errors import ConfigError

_AFTER_SIGTERM = 0.5
_STDERR_SHOWN = 300


class ServerProcess:
    def __init__(self, settings: MCPSettings, scrub: Scrubber) -> None:
        self.record = ExitRecord(uuid.uuid4().hex)
        self._settings = settings
        self._stderr = LastWords(scrub)
        self._tree = ProcessTree(self._take, self._stderr.feed, self._on_change)
        self._lines = LineSplitter(settings.max_bytes)
        self._broken: str | None = None
        self._is_leaving = False
        self._incoming, self._read_stream = anyio.create_memory_object_stream[SessionMessage](
            float("inf")
        )

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        """What the SDK reads and writes. Leaving kills whatever is left of the process."""
        program, *arguments = self._settings.command()
        environment = self._settings.environment() | await self._settings.user.get()
        folder = self._settings.folder()
        program = os.path.join(folder, program) if os.sep in program else program
        if (found := shutil.which(program, path=environment.get("PATH"))) is None:
            raise ConfigError(f"its command {program!r} was not found; install it on the PATH")
        write_stream, outgoing = anyio.create_memory_object_stream[SessionMessage]()

        async def write() -> None:
            with outgoing:
                async for each in outgoing:
                    text = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                    self._tree.write(text.encode() + b"\n")

        self.record.claim()
        writing = asyncio.create_task(write())
        try:
            await self._tree.start([found, *arguments], environment, folder, self.record.folder)
            yield self._read_stream, write_stream
        finally:
            writing.cancel()
            self._incoming.close()
            self._tree.close()

    @property
    def gone(self) -> bool:
        return self._tree.gone

    @property
    def is_alive(self) -> bool:
        tree = self._tree
        return not (self._is_leaving or self._broken or tree.mute or tree.exit is not None)

    @property
    def fault(self) -> str | None:
        """Why it no longer answers, as far as is known."""
        tree = self._tree
        if tree.exit is None:
            return self._broken or tree.error
        last_words = self._stderr.line(_STDERR_SHOWN)
        return self._broken or f"the server exited with {tree.exit}: {last_words}".rstrip(": ")

    def ask_to_exit(self) -> None:
        self._is_leaving = True
        self._tree.close_input()

    async def exited(self) -> None:
        await self._tree.until(lambda: self._tree.empty and self._tree.drained)

    async def end(self) -> bool:
        """End all its processes. Says whether any had to be killed."""
        forced, self._is_leaving = not self._tree.empty, True
        await self._tree.end(_AFTER_SIGTERM)
        return forced

    def _on_change(self) -> None:
        if self._tree.mute:
            self._incoming.close()
        elif self._tree.exit is not None:  # A process that it started has kept its stdout open.
            asyncio.get_running_loop().call_later(_AFTER_SIGTERM, self._incoming.close)

    def _take(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            for message in read_line(line).messages:
                self._deliver(message)
        if self._lines.overflowed:
            self._break(f"a message takes more than max_bytes, {self._settings.max_bytes:,}")

    def _deliver(self, message: Json) -> None:
        try:
            parsed = types.jsonrpc_message_adapter.validate_python(message, by_name=False)
        except ValidationError:
            return self._break("the server sent a message that is not JSON-RPC")
        with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            self._incoming.send_nowait(SessionMessage(parsed))
        return None

    def _break(self, why: str) -> None:
        self._broken = self._broken or why
        self._incoming.close()
