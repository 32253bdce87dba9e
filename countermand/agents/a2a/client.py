"""The operations of one remote agent, in whatever dialect its card names."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from countermand.agents.a2a import card, wire
from countermand.agents.a2a.dialects import Dialect
from countermand.agents.a2a.http import Http
from countermand.agents.a2a.settings import A2ASettings
from countermand.agents.errors import AgentError
from countermand.agents.remote import Remote, Update, within
from countermand.model.calls import Call

_CARD_SECONDS = 15
_REPLY_SECONDS = 30
_PAGES = 20


class A2AClient(Remote):
    settings: A2ASettings

    def __init__(self, settings: A2ASettings) -> None:
        super().__init__(settings)
        self._http = Http(settings)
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
            except AgentError as error:
                if not error.declined:
                    raise
                if heard:
                    raise AgentError("internal error", error.detail) from None
                if stream and error.kind == "unsupported" and not dialect.held:
                    stream = False
                elif _objects_to_our_context(error, call):
                    call = call.model_copy(update={"context_id": ""})
                else:
                    raise

    async def get(self, call: Call) -> Update:
        dialect = await self.dialect()
        task = dialect.task(await within(_REPLY_SECONDS, self._http.fetch(dialect.get(call))))
        if task.kind != "task" or task.task_id != call.task_id:
            raise AgentError("broken reply", "it is not the task that was asked for")
        return task

    async def cancel(self, call: Call) -> None:
        request = (await self.dialect()).cancel(call)
        request.headers = {**request.headers, **call.trace}
        await within(_REPLY_SECONDS, self._http.fetch(request))

    async def find_all(self, call: Call) -> list[Update]:
        dialect = await self.dialect()
        context, page, found = call.context_id or call.key, None, []
        for _ in range(_PAGES):
            request = dialect.listing(context, page)
            result = dialect.result(await within(_REPLY_SECONDS, self._http.fetch(request)))
            if not isinstance(result, dict) or not isinstance(result.get("tasks") or [], list):
                raise AgentError("broken reply", "it is not a list of tasks")
            # An agent may ignore the filter, and the tasks of others are not ours to cancel.
            tasks = [
                wire.read(task)
                for task in result.get("tasks") or []
                if isinstance(task, dict) and task.get("contextId") == context
            ]
            found += [
                task
                for task in tasks
                if call.key in task.asked or (context == call.key and not task.asked)
            ]
            if (found and not call.resent) or not (page := result.get("nextPageToken")):
                break
        return found


def _objects_to_our_context(error: AgentError, call: Call) -> bool:
    """A server may insist on choosing the context. One that the user chose is never dropped."""
    refused = error.kind in ("rejected", "not found") and "context" in error.detail.lower()
    return refused and call.context_id == call.key and call.task_id is None
