"""The operations of one remote agent, in whatever dialect its card names."""

import asyncio
import re
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import monotonic
from typing import Any

from countermand.agents.a2a import card, wire
from countermand.agents.a2a.dialects import Dialect
from countermand.agents.a2a.http import Http, Request
from countermand.agents.a2a.settings import A2ASettings
from countermand.agents.runtime.errors import AgentError, UnknownTask
from countermand.agents.runtime.remote import Remote, Update, within
from countermand.model.calls import Call

_CARD_SECONDS = 15
_REPLY_SECONDS = 30
_PAGES = 20
_FORGOTTEN_AFTER = 3.0
"""A store may take a moment to show a new task."""
_FORGOTTEN = "the agent no longer knows the task"
_BUFFERED_AFTER = 1.0
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class A2AClient(Remote):
    protocol = "a2a"
    settings: A2ASettings

    def __init__(self, settings: A2ASettings) -> None:
        super().__init__(settings)
        self._http = Http(settings, self.backoff)
        self.scrubber = self._http.scrubber
        self.buffered = False
        """A stream's events have come all at once, after a silence."""
        self._missing_since: dict[str, float] = {}
        self._dialect: Dialect | None = None
        self._discovery: asyncio.Task[Dialect | AgentError] | None = None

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

    @property
    def session_header(self) -> str | None:
        return self._http.session_header

    async def dialect(self) -> Dialect:
        """Reads the card once, however many callers wait for it."""
        if self._dialect:
            return self._dialect
        if self._discovery is None or self._discovery.done():
            self._discovery = asyncio.create_task(self._discover())
        found = await asyncio.shield(self._discovery)
        if isinstance(found, AgentError):
            raise AgentError(found.kind, found.detail, found.retry_in)
        return found

    async def _discover(self) -> Dialect | AgentError:
        try:
            discovery = card.discover(self._http, self.settings)
            self._dialect, streams = await within(_CARD_SECONDS, discovery)
        except AgentError as error:
            return error
        self.streams = (streams and self.settings.stream) or self._dialect.held
        return self._dialect

    async def send(self, call: Call) -> AsyncGenerator[Update, None]:
        """What the agent says to a message. It is sent again only if it was plainly declined."""
        dialect = await self.dialect()
        stream, is_our_context = self.streams, call.context_id == call.key and call.task_id is None
        call = call.model_copy(update={"context_id": _as_uuid(call.key)} if is_our_context else {})
        while True:
            request = self._addressed(dialect.send(call, stream), call)
            request.streams, request.repeatable = stream, False
            request.headers = {**request.headers, **call.trace}
            times = [monotonic()]
            try:
                async with aclosing(self._http.documents(request)) as documents:
                    async for document in documents:
                        times[2:] = [monotonic()]
                        update = dialect.event(document)
                        if update.resting and len(times) > 2 and not dialect.held:
                            waited, took = times[1] - times[0], times[2] - times[1]
                            self.buffered |= waited > _BUFFERED_AFTER and took < waited / 20
                        update.context_id = update.context_id or call.context_id or None
                        call.context_id = update.context_id or ""
                        yield update
                return
            except AgentError as error:
                if not error.declined:
                    raise
                if len(times) > 1:
                    raise AgentError("internal error", error.detail) from None
                if stream and error.kind == "unsupported" and not dialect.held:
                    stream = False
                elif is_our_context and call.context_id and _is_about_the_context(error):
                    call.context_id = ""  # A server may insist on choosing it.
                else:
                    raise

    async def get(self, call: Call) -> Update:
        dialect = await self.dialect()
        missing_since = self._missing_since.pop(call.key, None)
        try:
            task = dialect.task(await self._fetch(dialect.get(call), call))
        except UnknownTask:
            if self.settings.lost_task != "ended":
                raise
            if missing_since is None or monotonic() - missing_since < _FORGOTTEN_AFTER:
                self._missing_since[call.key] = missing_since or monotonic()
                raise
            return Update("task", call.task_id, state="failed", note=_FORGOTTEN)
        if task.kind != "task" or task.task_id != call.task_id:
            raise AgentError("broken reply", "it is not the task that was asked for")
        self.streams &= not self.buffered  # It has a store, so polling will do.
        return task

    async def cancel(self, call: Call) -> None:
        request = (await self.dialect()).cancel(call)
        request.headers = {**request.headers, **call.trace}
        await self._fetch(request, call, urgent=True)

    async def find_all(self, call: Call) -> list[Update]:
        if call.context_id not in ("", call.key):
            return await self._find_in(call.context_id, call)
        # Version 0.1.0 sent the key itself as the context.
        return await self._find_in(_as_uuid(call.key), call) or await self._find_in(call.key, call)

    async def _find_in(self, context: str, call: Call) -> list[Update]:
        dialect, page, found = await self.dialect(), None, []
        is_ours_alone = context in (call.key, _as_uuid(call.key))
        for _ in range(_PAGES):
            result = dialect.result(await self._fetch(dialect.listing(context, page), call))
            if not isinstance(result, dict) or not isinstance(result.get("tasks") or [], list):
                raise AgentError("broken reply", "it is not a list of tasks")
            # An agent may ignore the filter, and the tasks of others are not ours to cancel.
            tasks = [
                wire.read(task)
                for task in result.get("tasks") or []
                if isinstance(task, dict) and task.get("contextId") == context
            ]
            found += [t for t in tasks if call.key in t.asked or (is_ours_alone and not t.asked)]
            if (found and not call.resent) or not (page := result.get("nextPageToken")):
                break
        return found

    async def _fetch(self, request: Request, call: Call, urgent: bool = False) -> Any:
        await self.backoff.wait(urgent)
        return await within(_REPLY_SECONDS, self._http.fetch(self._addressed(request, call)))

    def _addressed(self, request: Request, call: Call) -> Request:
        if name := self.settings.session_header:
            request.headers = {**request.headers, name: _as_uuid(call.conversation or call.key)}
        return request


def _as_uuid(name: str) -> str:
    """Some servers take nothing else as the id of a context or a session."""
    return name if _UUID.fullmatch(name) else str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def _is_about_the_context(error: AgentError) -> bool:
    return error.kind in ("rejected", "not found") and "context" in error.detail.lower()
