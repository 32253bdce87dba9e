"""The events of a whole tree of runs as one stream, which can be taken up again at any event."""

import asyncio
import base64
import contextlib
import json
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client.history import executions
from countermand.client.history.long_polls import LongPolls
from countermand.client.history.reader import History, kind
from countermand.client.rpc import describe, is_gone
from countermand.model.errors import UsageError, clip
from countermand.model.messages import Execution
from countermand.model.views.events import Event

END = "end"
"""The offset of the last event."""
_PER_EXECUTION = 10**9
"""A count starts from a multiple of this in each execution, for earlier ones may be gone."""


@dataclass
class _Item:
    event: Event
    path: str
    count: int
    ended: list[str] = field(default_factory=list)


class EventStream:
    """Follows the histories of a run and its descendants.

    An offset counts the events that each live workflow has given. A parent's events wait at a
    child's closing until the child's are all out, so a child that has closed needs no count.
    """

    def __init__(self, client: Client, offset: str | None) -> None:
        self._client = client
        self._counts = _read_offset(offset)
        self._skip = dict(self._counts)
        self._queue: asyncio.Queue[_Item] = asyncio.Queue(100)
        self._polls = LongPolls(client)

    async def events(self, run: str, execution: str) -> AsyncGenerator[Event, None]:
        """Ends when the root has closed."""
        root = asyncio.create_task(self._follow_run(run, execution, "", asyncio.Event()))
        item: asyncio.Future[_Item] | None = None
        try:
            while not (root.done() and self._queue.empty()):
                item = asyncio.ensure_future(self._queue.get())
                await asyncio.wait([root, item], return_when=asyncio.FIRST_COMPLETED)
                if not item.cancel():
                    yield self._stamp(item.result())
            root.result()
        finally:
            root.cancel()
            if item is not None:
                item.cancel()
            await asyncio.gather(root, return_exceptions=True)

    def _stamp(self, item: _Item) -> Event:
        self._counts[item.path] = item.count
        for path in item.ended:
            self._counts.pop(path, None)
        packed = zlib.compress(json.dumps(self._counts).encode())
        alone = self._counts.keys() == {""}
        item.event.offset = str(item.count) if alone else base64.urlsafe_b64encode(packed).decode()
        return item.event

    async def _follow_run(self, run: str, first: str, path: str, closed: asyncio.Event) -> None:
        """From the execution `first` on, passing over those that are past retention."""
        execution: str | None = first
        while execution is not None:
            history = History(self._client, run, execution)
            records = self._polls.follow(history, closed) if path else history.events(wait=True)
            try:
                async with contextlib.aclosing(records):
                    await self._follow(history, records, path)
                return
            except RPCError as error:
                if not is_gone(error):
                    raise
            execution = await self._next_kept(history, history.first_execution or first)

    async def _next_kept(self, gone: History, first: str) -> str | None:
        latest = await describe(self._client, gone.run)
        if latest is None or latest.raw_info.first_run_id != first:
            return None
        found = await executions.earliest(self._client, latest)
        return found if found != gone.execution else None

    async def _follow(
        self, history: History, records: AsyncIterator[tuple[HistoryEvent, list[Event]]], path: str
    ) -> None:
        count, skip, ended = 0, self._skip.get(path, 0), []
        waiting: dict[str, Execution] = {}
        children: dict[str, asyncio.Task[None]] = {}
        closed: dict[str, asyncio.Event] = {}
        try:
            async for record, events in records:
                if (child := _child_in(record, history)) is not None:
                    name = _join(path, history.path_of_child(child.run) or "")
                    if "started" in kind(record):
                        waiting[name] = child
                    else:
                        if waiting.pop(name, None) is None and name in children:
                            closed.pop(name).set()
                            await children.pop(name)
                        ended.append(name)
                count = max(count, history.number * _PER_EXECUTION)
                for event in events:
                    if path and event.type == "state":
                        continue  # Its parent's `status` event says the same.
                    if (count := count + 1) > skip:
                        event.source = _join(path, event.source)
                        await self._queue.put(_Item(event, path, count, ended))
                    ended = []
                if count >= skip:
                    for name, child in waiting.items():
                        closed[name] = asyncio.Event()
                        following = self._follow_run(child.run, child.execution, name, closed[name])
                        children[name] = asyncio.create_task(following)
                    waiting = {}
        finally:
            for task in children.values():
                task.cancel()
            await asyncio.gather(*children.values(), return_exceptions=True)


def _child_in(record: HistoryEvent, parent: History) -> Execution | None:
    """The child delegation that this event says has started or closed."""
    if not kind(record).startswith("child_workflow_execution_"):
        return None
    child = getattr(record, kind(record)).workflow_execution
    if parent.path_of_child(child.workflow_id) is None:
        return None
    return Execution(run=child.workflow_id, execution=child.run_id)


def _join(path: str, name: str) -> str:
    return f"{path}/{name}".strip("/")


def _read_offset(offset: str | None) -> dict[str, int]:
    if not offset:
        return {}
    try:
        if offset.isdigit():
            return {"": int(offset)}
        text = zlib.decompressobj().decompress(base64.urlsafe_b64decode(offset), 2**22)
        return {str(path): int(count) for path, count in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError, zlib.error):
        raise UsageError(
            f"{clip(offset, 40)!r} is not an offset; give the `offset` of an earlier event"
        ) from None
