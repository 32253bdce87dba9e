"""The operations of one remote agent, in whatever dialect its card names."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import TypeVar

from countermand.agents.a2a import card, wire
from countermand.agents.a2a.dialects import Dialect
from countermand.agents.a2a.http import Http
from countermand.agents.a2a.settings import A2ASettings
from countermand.agents.a2a.trouble import Trouble
from countermand.agents.a2a.wire import Update
from countermand.model.calls import Call

T = TypeVar("T")

_CARD_SECONDS = 15
_REPLY_SECONDS = 30
_HOLD_SECONDS = 2
_PAGES = 20


async def _within(seconds: float, request: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(seconds):
            return await request
    except TimeoutError:
        raise Trouble("no answer", f"nothing whole in {seconds} s") from None


class Peer:
    """Every method raises Trouble, and nothing else."""

    def __init__(self, settings: A2ASettings) -> None:
        self.settings = settings
        self.watchers: dict[str, Callable[[Update], None]] = {}
        """By call key: how `stop` passes an end that it has read to a watcher in this process."""
        self._http = Http(settings)
        self._dialect: Dialect | None = None
        self._discovery: asyncio.Task[Dialect | Trouble] | None = None
        self.streams = True
        self._unwritten: set[object] = set()
        self._cancels_out = asyncio.Event()
        self._cancels_out.set()

    async def aclose(self) -> None:
        if self._discovery:
            self._discovery.cancel()
            await asyncio.wait([self._discovery])
            self._discovery = None
        await self._http.aclose()

    @property
    def known(self) -> bool:
        """Whether the card has been read."""
        return self._dialect is not None

    async def dialect(self) -> Dialect:
        """Reads the card once, however many callers wait for it."""
        if self._dialect:
            return self._dialect
        if self._discovery is None or self._discovery.done():
            self._discovery = asyncio.create_task(self._discover())
        found = await asyncio.shield(self._discovery)
        if isinstance(found, Trouble):
            raise Trouble(found.kind, found.detail, found.retry_in)
        return found

    async def _discover(self) -> Dialect | Trouble:
        try:
            discovery = card.discover(self._http, self.settings)
            self._dialect, streams = await _within(_CARD_SECONDS, discovery)
        except Trouble as trouble:
            return trouble
        self.streams = streams or self._dialect.held
        return self._dialect

    async def send(self, call: Call) -> AsyncGenerator[Update, None]:
        """What the agent says to a message. It is sent again only if it was plainly declined."""
        dialect = await self.dialect()
        stream = self.streams
        while True:
            request = dialect.send(call, stream)
            request.streams, request.repeatable = stream, False
            request.headers = {**request.headers, **call.trace}
            heard = False
            try:
                async with aclosing(self._http.documents(request)) as documents:
                    async for document in documents:
                        heard = True
                        yield dialect.event(document)
                return
            except Trouble as trouble:
                if heard and trouble.declined:
                    raise Trouble("internal error", trouble.detail) from None
                if stream and trouble.kind == "unsupported" and not dialect.held:
                    stream = False
                elif _objects_to_our_context(trouble, call):
                    call = call.model_copy(update={"context_id": ""})
                else:
                    raise

    async def get(self, call: Call) -> Update:
        """Read the task back. Cancels that are still being written go first."""
        dialect = await self.dialect()
        if not self._cancels_out.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(_HOLD_SECONDS):
                    await self._cancels_out.wait()
        task = dialect.task(await _within(_REPLY_SECONDS, self._http.fetch(dialect.get(call))))
        if task.kind != "task" or task.task_id != call.task_id:
            raise Trouble("broken reply", "it is not the task that was asked for")
        return task

    async def cancel(self, call: Call) -> None:
        """Ask for a stop. The task in the reply is not read: only a read-back is believed."""
        request = (await self.dialect()).cancel(call)
        request.headers = {**request.headers, **call.trace}
        ticket = object()

        def written() -> None:
            self._unwritten.discard(ticket)
            if not self._unwritten:
                self._cancels_out.set()

        request.on_written = written
        self._unwritten.add(ticket)
        self._cancels_out.clear()
        try:
            await _within(_REPLY_SECONDS, self._http.fetch(request))
        finally:
            written()

    async def find(self, call: Call) -> Update | None:
        """The task that a send made. None proves nothing, because listings lag."""
        dialect = await self.dialect()
        context, page = call.context_id or call.key, None
        for _ in range(_PAGES):
            request = dialect.listing(context, page)
            result = dialect.result(await _within(_REPLY_SECONDS, self._http.fetch(request)))
            if not isinstance(result, dict) or not isinstance(result.get("tasks") or [], list):
                raise Trouble("broken reply", "it is not a list of tasks")
            # An agent may ignore the filter, and the tasks of others are not ours to cancel.
            tasks = [
                wire.read(task)
                for task in result.get("tasks") or []
                if isinstance(task, dict) and task.get("contextId") == context
            ]
            for task in tasks:
                if call.key in task.asked or (context == call.key and not task.asked):
                    return task
            if not (page := result.get("nextPageToken")):
                break
        return None


def _objects_to_our_context(trouble: Trouble, call: Call) -> bool:
    """A server may insist on choosing the context. One that the user chose is never dropped."""
    refused = trouble.kind in ("rejected", "not found") and "context" in trouble.detail.lower()
    return refused and call.context_id == call.key and call.task_id is None
