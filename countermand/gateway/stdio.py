"""This process's standard input and output as asyncio streams, kept for the protocol alone."""

import asyncio
import os
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

_BLOCK = 65536
_FLUSH = 5.0


@asynccontextmanager
async def streams(
    longest_line: int = _BLOCK,
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    """From here on, whatever else is printed, by a library or a subprocess, goes to stderr.

    Threads do the copying, because the event loop cannot wait on a file or on /dev/null.
    """
    stdout = os.dup(1)
    os.dup2(2, 1)
    ours, theirs = socket.socketpair()

    def take_in() -> None:
        with suppress(OSError):
            while data := os.read(0, _BLOCK):
                theirs.sendall(data)
        with suppress(OSError):
            theirs.shutdown(socket.SHUT_WR)

    def give_out() -> None:
        with suppress(OSError), open(stdout, "wb") as file:
            while data := theirs.recv(_BLOCK):
                file.write(data)
                file.flush()
        with suppress(OSError):
            theirs.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=take_in, daemon=True).start()
    (output := threading.Thread(target=give_out, daemon=True)).start()
    reader, writer = await asyncio.open_connection(sock=ours, limit=longest_line)
    try:
        yield reader, writer
    finally:
        writer.close()
        await asyncio.to_thread(output.join, _FLUSH)
