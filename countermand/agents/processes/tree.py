"""The worker's handle on an agent and every process below it, held through a reaper."""

import asyncio
import json
import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from countermand.agents.processes import reaper
from countermand.agents.processes.pipes import LineSplitter
from countermand.agents.runtime.concurrency import Changes, Deadline


class _PipeReader(asyncio.Protocol):
    def __init__(self, on_data: Callable[[bytes], None], on_change: Callable[[], None]) -> None:
        self._on_data = on_data
        self._on_change = on_change
        self.closed = False

    def data_received(self, data: bytes) -> None:
        self._on_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._on_change()


class ProcessTree:
    """An agent's processes. Whenever an attribute may have changed, `changes` and `on_change` hear.

    `end` kills them all and gives the proof. Closing it, or the death of this process, only kills.
    """

    def __init__(
        self,
        on_output: Callable[[bytes], None],
        on_errors: Callable[[bytes], None],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.changes = Changes()
        self.error: str | None = None
        """Why the agent could not be started."""
        self.exit: int | None = None
        """The agent's own exit status. Its descendants may live on."""
        self.empty = False
        self.gone = False
        """The reaper has confirmed that nothing is left."""
        self._tell_owner = on_change
        self._news = LineSplitter()
        self._pid: int | None = None
        self._is_killed = False
        self._control_in = _PipeReader(self._on_news, self._on_control_closed)
        self._stdout = _PipeReader(on_output, self._on_change)
        self._stderr = _PipeReader(on_errors, self._on_change)
        self._transports: list[asyncio.BaseTransport] = []
        self._reaper: subprocess.Popen[bytes] | None = None
        self._control: asyncio.WriteTransport | None = None
        self._stdin: asyncio.WriteTransport | None = None

    async def start(self, command: list[str], env: dict[str, str], cwd: str, folder: Path) -> None:
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with theirs:
            self._control, _ = await loop.create_connection(lambda: self._control_in, sock=ours)
            self._transports.append(self._control)
            arguments = [str(theirs.fileno()), str(os.getpid()), str(folder)]
            # Not asyncio's subprocess, which kills its child on closing and so would free the tree.
            # A new session keeps a signal to the worker's group, or Ctrl-C, from the reaper.
            self._reaper = process = subprocess.Popen(
                [sys.executable, "-I", "-S", reaper.__file__, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # The agent could read the worker's secrets out of its parent's environment.
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
        self._transports += [
            (await loop.connect_read_pipe(lambda: self._stdout, process.stdout))[0],
            (await loop.connect_read_pipe(lambda: self._stderr, process.stderr))[0],
        ]
        self._order(json.dumps({"command": command, "env": env, "cwd": cwd}).encode() + b"\n")

    @property
    def started(self) -> bool:
        return self._reaper is not None

    @property
    def unguarded(self) -> bool:
        """The reaper is no more. Unless the tree is `gone`, nothing can now tell if it is."""
        return self._control_in.closed

    @property
    def mute(self) -> bool:
        """Nothing more can come from the agent."""
        return self._stdout.closed

    @property
    def drained(self) -> bool:
        return self._stdout.closed and self._stderr.closed

    def write(self, data: bytes) -> None:
        """Never blocks, so an agent that does not read cannot hold up its own stop."""
        if self._stdin and not self._stdin.is_closing():
            self._stdin.write(data)

    def close_input(self) -> None:
        if self._stdin:
            self._stdin.close()

    async def until(
        self,
        holds: Callable[[], object],
        seconds: float = math.inf,
        deadline: Deadline | None = None,
    ) -> None:
        """Like `changes.until`, but it gives up once no reaper is left to bring news."""
        await self.changes.until(lambda: holds() or self.unguarded, seconds, deadline)

    async def end(
        self,
        after_sigterm: float = 0,
        deadline: Deadline | None = None,
        *,
        after_sigkill: float = math.inf,
        restart: bool = False,
    ) -> bool:
        """Kill every process, and say whether the reaper has seen the last one die.

        With `after_sigterm` they first get so many seconds to leave, but not past the `deadline`.
        With `restart` another tree will follow, so the exit record is left open.
        """
        if not self.started:
            return True
        if after_sigterm and not self.empty:
            self._order(reaper.TERMINATE)
            await self.until(lambda: self.empty, after_sigterm, deadline)
        self._order(reaper.KILL_FOR_RESTART if restart else reaper.KILL)
        await self.until(lambda: self.gone, after_sigkill)
        return self.gone

    def close(self) -> None:
        for transport in self._transports:
            transport.close()
        if self._stdin and (not self._stdin.is_closing() or self._stdin.get_write_buffer_size()):
            self._stdin.abort()
        self._stdin = None
        self._collect(0.005)

    def _collect(self, pause: float) -> None:
        if self._reaper and self._reaper.poll() is None:
            asyncio.get_running_loop().call_later(pause, self._collect, min(pause * 2, 60))

    def _order(self, order: bytes) -> None:
        """The reaper leaves after a kill. A later write would fail, and drop its unread proof."""
        if self._control and not (self._control.is_closing() or self._is_killed):
            self._is_killed = order in (reaper.KILL, reaper.KILL_FOR_RESTART)
            self._control.write(order)

    def _on_change(self) -> None:
        self.changes.notify()
        self._tell_owner()

    def _on_news(self, data: bytes) -> None:
        for news in map(json.loads, self._news.feed(data)):
            self._pid = news.get("pid", self._pid)
            self.error = news.get("error", self.error)
            self.exit = news.get("exit", self.exit)
            self.gone = news.get("gone", self.gone)
            self.empty = news.get("empty", self.empty or self.gone)
        self._on_change()

    def _on_control_closed(self) -> None:
        if self._pid and self.exit is None and self._stdin:
            # The reaper was killed. This is all that can still be reached, and it proves nothing.
            with suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)
        self._on_change()
