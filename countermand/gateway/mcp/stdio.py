"""Serves one host on standard input and output."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from mcp.server.stdio import stdio_server

from countermand.gateway.mcp.server import ToolServer


class _TextFile:
    """Streams as the file that the SDK wants. Its own read of stdin cannot be interrupted."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def __aiter__(self) -> AsyncIterator[str]:
        with suppress(ConnectionError):
            async for line in self._reader:
                yield line.decode(errors="replace")

    async def write(self, text: str) -> None:
        self._writer.write(text.encode())

    async def flush(self) -> None:
        with suppress(ConnectionError):
            await self._writer.drain()


async def serve(
    server: ToolServer,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    stop: asyncio.Event,
) -> None:
    """Serve until the host leaves or `stop` is set. Either cancels the calls that are open.

    Raises Unavailable if a cancel could not be recorded.
    """
    file: Any = _TextFile(reader, writer)

    async def listen() -> None:
        async with stdio_server(file, file) as (incoming, outgoing):
            await server.sdk.run(incoming, outgoing, server.sdk.create_initialization_options())

    listening, stopping = asyncio.create_task(listen()), asyncio.create_task(stop.wait())
    await asyncio.wait([listening, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    writer.transport.pause_reading()  # type: ignore[attr-defined]
    reader.feed_eof()
    try:
        await listening
    finally:
        await server.calls.finish()
