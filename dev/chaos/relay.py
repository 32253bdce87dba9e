"""Passes a worker's connections on to Temporal, and can stop doing so."""

import asyncio
import contextlib
from typing import Self


class Relay:
    def __init__(self, target: int) -> None:
        self._target = target
        self._open = asyncio.Event()
        self._open.set()
        self._writers: set[asyncio.StreamWriter] = set()

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._serve, "127.0.0.1")
        self.port: int = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        self._drop()

    async def partition(self, seconds: float, lossy: bool) -> None:
        """Nothing passes for so long. Then what was held back arrives late, or is lost."""
        self._open.clear()
        await asyncio.sleep(seconds)
        if lossy:
            self._drop()
        self._open.set()

    def _drop(self) -> None:
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            answers, onward = await asyncio.open_connection("127.0.0.1", self._target)
            await asyncio.gather(self._copy(reader, onward), self._copy(answers, writer))

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while (data := await reader.read(2**16)) and await self._open.wait():
                if writer.is_closing():
                    break
                writer.write(data)
        self._writers.discard(writer)
