"""Follows a call that the server has made a task, in either era's form of tasks."""

import asyncio
from contextlib import suppress
from time import monotonic

from countermand.adapters import Task
from countermand.agents.concurrency import cancel_all, pause
from countermand.agents.json_values import Json, fields, string
from countermand.agents.mcp.connection import Connection, ErrorReply, NoAnswer
from countermand.agents.mcp.results import task_of
from countermand.agents.mcp.status import Status

_FIRST_POLL, _LAST_POLL = 0.02, 1.0
_REPLY_SECONDS = 30


def task_id_in(reply: Json) -> str | None:
    created = reply if reply.get("resultType") == "task" else fields(reply.get("task"))
    return string(created.get("taskId")) or None


async def responses_to(requests: object, status: Status) -> Json:
    """A stateless server's questions come in a result, and their answers go in the next request."""
    asked = {key: fields(request) for key, request in fields(requests).items()}
    for request in asked.values():
        if request.get("method") != "elicitation/create":
            raise ErrorReply(f"the tool needs {request.get('method')}, which is not offered", 0)
    return {key: await status.ask(fields(each.get("params"))) for key, each in asked.items()}


class ServerTask:
    def __init__(self, connection: Connection, id: str, status: Status, patience: float) -> None:
        self.id = id
        self._connection = connection
        self._status = status
        self._patience = patience
        self._interval = _FIRST_POLL
        self._wake = asyncio.Event()
        self._cancel_is_due = False
        self._answered: set[str] = set()
        self._answering: asyncio.Task[object] | None = None

    def cancel(self) -> None:
        self._cancel_is_due, self._interval = True, _FIRST_POLL
        self._wake.set()

    async def follow(self) -> Task:
        """Until its status shows an end. Raises NoAnswer, since no error shows one."""
        heard_at = monotonic()
        try:
            while True:
                try:
                    if end := await self._poll():
                        return end
                    heard_at = monotonic()
                except (NoAnswer, ErrorReply, TimeoutError) as error:
                    why = f"its task cannot be read: {str(error) or 'no reply'}"
                    is_final = self._connection.process or isinstance(error, ErrorReply)
                    if is_final or monotonic() - heard_at > self._patience:
                        raise NoAnswer(why) from None
                    self._status.progress(why)
                self._interval = min(1.5 * self._interval, _LAST_POLL)
                await pause(self._interval, self._wake)
        finally:
            await cancel_all([self._answering] if self._answering else [])

    async def _poll(self) -> Task | None:
        if self._cancel_is_due:
            with suppress(ErrorReply):  # It has ended already, as the read will show.
                await self._request("tasks/cancel")
            self._cancel_is_due = False
        task = await self._request("tasks/get")
        state, message = task.get("status"), string(task.get("statusMessage")) or None
        if state == "cancelled":
            return Task(state="canceled", detail=message)
        if state in ("completed", "failed"):
            return await self._end(task, message)
        if state == "input_required":
            self._start_answering(task)
        else:
            self._status.progress(message)
        return None

    async def _end(self, task: Json, message: str | None) -> Task:
        if not self._connection.is_stateless:
            try:
                return task_of(await self._request("tasks/result"))
            except ErrorReply as error:
                return Task(state="failed", detail=message or str(error))
        if task["status"] == "completed":
            return task_of(fields(task.get("result")))
        return Task(
            state="failed", detail=string(fields(task.get("error")).get("message")) or message
        )

    def _start_answering(self, task: Json) -> None:
        """Beside the polling, so that a cancel does not wait for a person."""
        if self._answering and not self._answering.done():
            return
        if finished := self._answering:
            self._answering = None
            finished.result()
        if not self._connection.is_stateless:  # The server asks on the stream of this request.
            waiting = self._connection.request("tasks/result", {"taskId": self.id})
            self._answering = asyncio.create_task(waiting)
        elif new := fields(task.get("inputRequests")).keys() - self._answered:
            asked = {key: each for key, each in task["inputRequests"].items() if key in new}
            self._answering = asyncio.create_task(self._answer(asked))

    async def _answer(self, requests: Json) -> None:
        responses = await responses_to(requests, self._status)
        await self._request("tasks/update", inputResponses=responses)
        self._answered |= requests.keys()
        self._interval = _FIRST_POLL
        self._wake.set()

    async def _request(self, method: str, **params: object) -> Json:
        async with asyncio.timeout(_REPLY_SECONDS):
            return await self._connection.request(method, {"taskId": self.id, **params})
