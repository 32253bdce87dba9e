"""One open stream of a run. How it closes decides whether the run goes on.

at the run's end, or at a question   it has ended by design, and cancels nothing
the page goes away                   that is how a stock client says Stop
this server stops, or fails          the page did not choose it, and has longer to come back
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from countermand.addons.viewers import rules
from countermand.addons.viewers.client import Viewer
from countermand.client.cancels import is_committed
from countermand.client.client import Client
from countermand.client.rpc import describe, translated
from countermand.client.run import Run
from countermand.gateway.callers import masked
from countermand.gateway.chat.story import Story
from countermand.gateway.chat.writers import Turn, Writer
from countermand.gateway.runs import RETRY_SECONDS
from countermand.model.errors import Lost, Unavailable
from countermand.model.messages import CancelRequest
from countermand.model.views.events import Event
from countermand.settings.converter import fetch

_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}
_KEEP_ALIVE = 15.0
_QUIET, _LONGEST_WAIT = 0.25, 2.0
"""A question waits for a pause in the events, so that those asked together are shown together."""
_RECORD_SECONDS = 3.0
_STOPPING = "the server is stopping; attach to the stream again, or the run may be cancelled"


@dataclass(frozen=True)
class OnDrop:
    cancel: CancelRequest
    principal: str | None
    seconds: float
    is_asking: Callable[[], Awaitable[bool]] | None = None
    """If the run had a question open already. A page that only looked in does not stop it."""


class Stream:
    """An ASGI response."""

    def __init__(self, client: Client, turn: Turn, writer: Writer, on_drop: OnDrop | None) -> None:
        self._client, self._turn, self._writer, self._on_drop = client, turn, writer, on_drop
        self._turns = [turn.after, turn] if turn.after else [turn]

    def _view(self, runs: list[str]) -> list[Viewer]:
        if (on_drop := self._on_drop) is None:
            return []
        return [Viewer(self._client, run, on_drop.cancel, on_drop.principal) for run in runs]

    async def take_back_drops(self, waiting: list[str]) -> None:
        """Of runs that wait behind this one. The page that has reloaded may be theirs."""
        viewers = self._view(waiting)
        for viewer in viewers:
            viewer.end()
        await _recorded(viewers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        viewers = self._view([each.run for each in self._turns])
        writing = asyncio.create_task(self._write(partial(_send, send), viewers))
        gone = asyncio.create_task(_until_gone(receive))
        try:
            await asyncio.wait([writing, gone], return_when=asyncio.FIRST_COMPLETED)
            if not writing.done() or isinstance(writing.exception(), ClientDisconnect):
                writing.cancel()
                await self._note_drop(viewers)
            else:
                writing.result()
        except asyncio.CancelledError:
            if writing.cancel() and not gone.done():
                self._writer.fail(_STOPPING)
                with contextlib.suppress(Exception):
                    async with asyncio.timeout(_RECORD_SECONDS):
                        await self._flush(send, more=False)
            raise
        finally:
            writing.cancel()
            gone.cancel()
            for viewer in viewers:
                viewer.drop(rules.SILENCE)
            await _recorded(viewers)

    async def _note_drop(self, viewers: list[Viewer]) -> None:
        if self._on_drop is None:
            return
        with contextlib.suppress(Unavailable):
            if self._on_drop.is_asking and await self._on_drop.is_asking():
                viewers[-1].end()
        for viewer in viewers:
            viewer.drop(self._on_drop.seconds)

    async def _write(self, send: Send, viewers: list[Viewer]) -> None:
        headers = {**_HEADERS, **self._writer.headers, "x-countermand-run": quote(self._turn.run)}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        self._writer.start(self._turn)
        try:
            for turn in self._turns:
                if is_at_a_question := await self._follow(turn, send):
                    break
        except ClientDisconnect:
            raise
        except Exception as error:
            self._writer.fail(str(masked(error)))
        else:
            for viewer in viewers:
                viewer.end()
            if is_at_a_question:  # Or this could come after the answer's stream has attached.
                await _recorded(viewers)
        await self._flush(send, more=False)

    async def _follow(self, turn: Turn, send: Send) -> bool:
        """To the run's end, or to a question."""
        clock, check_by = asyncio.get_running_loop().time, math.inf
        run, story = self._client.run(turn.run), Story(turn, self._writer)
        async with contextlib.aclosing(self._events(run, story)) as events:
            coming = asyncio.ensure_future(anext(events))
            try:
                while True:
                    await self._flush(send)
                    is_asking = bool(story.questions)
                    check_by = min(check_by, clock() + _LONGEST_WAIT) if is_asking else math.inf
                    await asyncio.wait([coming], timeout=_QUIET if is_asking else _KEEP_ALIVE)
                    if is_asking and (not coming.done() or clock() > check_by):
                        check_by = math.inf
                        if await self._ends_at_a_question(run, story):
                            return True
                    if not coming.done():
                        await send(_body(b": waiting\n\n"))
                    elif (event := coming.result()).outcome is not None:
                        story.conclude(event.outcome, ends_the_stream=turn is self._turn)
                        return False
                    else:
                        story.take(event)
                        coming = asyncio.ensure_future(anext(events))
            finally:
                coming.cancel()
                await asyncio.wait([coming])

    async def _ends_at_a_question(self, run: Run, story: Story) -> bool:
        """The events may be old ones, of a question that has long been answered."""
        with contextlib.suppress(Unavailable):
            if run.id != self._turn.run and not await self._is_committed(run):
                return False  # The message that waits behind it is about to cancel it.
            if asked := story.still_asked(await run.show()):
                self._writer.ask(asked)
                return True
        return False

    async def _is_committed(self, run: Run) -> bool:
        with translated(temporal := self._client.temporal):
            described = await describe(temporal, run.id)
            return described is not None and await is_committed(described)

    async def _events(self, run: Run, story: Story) -> AsyncGenerator[Event, None]:
        offset = None
        while True:
            try:
                async with contextlib.aclosing(run.events(offset)) as events:
                    async for event in events:
                        yield await self._with_content(event, story)
                        offset = event.offset
            except Lost:
                raise
            except Unavailable:
                await asyncio.sleep(RETRY_SECONDS)

    async def _with_content(self, event: Event, story: Story) -> Event:
        if event.chunk is not None and story.shows(event):
            temporal = self._client.temporal
            with translated(temporal):
                parts = [await fetch(temporal.data_converter, part) for part in event.chunk.parts]
            event.chunk = event.chunk.model_copy(update={"parts": parts})
        return event

    async def _flush(self, send: Send, more: bool = True) -> None:
        if (frames := self._writer.flush()) or not more:
            await send(_body(frames, more))


async def _recorded(viewers: list[Viewer]) -> None:
    await asyncio.gather(*(each.recorded(_RECORD_SECONDS) for each in viewers))


def _body(frames: bytes, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": frames, "more_body": more}


async def _send(send: Send, message: Message) -> None:
    try:
        await send(message)
    except OSError:  # Some servers say in this way that the connection has closed.
        raise ClientDisconnect from None


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
