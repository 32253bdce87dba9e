"""Shows a run as it goes, on stderr: a live tree on a terminal, and plain lines elsewhere."""

import asyncio
import contextlib
import contextvars
import io
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text
from rich.tree import Tree

from countermand.cli import render
from countermand.model.errors import clip
from countermand.model.outcome import Outcome
from countermand.model.text import plain
from countermand.model.views.events import Event


@dataclass
class _Node:
    status: Text
    latest: str = ""
    children: dict[str, "_Node"] = field(default_factory=dict)


class _LiveTree:
    def __init__(self, run: str) -> None:
        self._run = run
        self._root = _Node(render.line(run))

    def take(self, event: Event) -> None:
        if event.call is not None:
            return  # Its work has a status of its own.
        node, name = self._root, self._run
        for name in filter(None, event.source.split("/")):
            node = node.children.setdefault(name, _Node(render.line(name)))
        if event.type in ("state", "status"):
            node.status = render.event_line(event.model_copy(update={"source": name}))
            node.latest = node.latest if event.state in ("working", "canceling") else ""
        elif event.chunk is not None:
            node.latest = clip(render.preview(event.chunk.parts)[-60:])
        else:
            node.latest = clip(event.text or "", 500)

    def __rich__(self) -> Tree:
        return self._draw(self._root)

    def _draw(self, node: _Node) -> Tree:
        tree = Tree(node.status + Text(f"  {plain(node.latest)}", style="not bold dim"))
        tree.children = [self._draw(child) for child in list(node.children.values())]
        return tree


class _Above(io.TextIOBase):
    """Prints whole lines above the tree, from the event loop.

    Rich's own redirection would draw from the thread that wrote, which may be a workflow's sandbox.
    """

    def __init__(self, console: Console) -> None:
        self._console = console
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._partial = ""

    def write(self, text: str) -> int:
        self._loop.call_soon_threadsafe(self._print, text, context=self._context)
        return len(text)

    def _print(self, text: str) -> None:
        *lines, self._partial = (self._partial + text).split("\n")
        for line in lines:
            self._console.print(Text.from_ansi(line))


async def follow(run: str, events: AsyncIterator[Event]) -> Outcome:
    console = Console(file=sys.stderr, highlight=False)
    board, began = _LiveTree(run), None
    with contextlib.ExitStack() as stack:
        if console.is_terminal:
            own: Any = _Above(console)
            no_redirection: Any = {"redirect_stdout": False, "redirect_stderr": False}
            stack.enter_context(Live(board, console=console, transient=True, **no_redirection))
            stack.enter_context(contextlib.redirect_stdout(own))
            stack.enter_context(contextlib.redirect_stderr(own))
        async for event in events:
            if event.outcome is not None:
                return event.outcome
            began = began or event.time
            if console.is_terminal:
                board.take(event)
            else:
                print(stamped(event, began), file=sys.stderr, flush=True)
    raise AssertionError("the last event of a run is its Outcome")


def stamped(event: Event, began: float) -> str:
    return f"{event.time - began:7.2f}s  {render.event_line(event).plain}"
