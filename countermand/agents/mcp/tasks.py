"""Follows a call that the server has made a task, in either era's form of tasks."""

import asyncio
from contextlib import suppress
from time import monotonic

from countermand.adapters import Task
from countermand.agents.mcp.connection import Connection, ErrorReply, NoAnswer
from countermand.agents.mcp.exchange import Exchange
from countermand.agents.mcp.results import task_of
from countermand.agents.mcp.status import Status
from countermand.agents.runtime.concurrency import cancel_all, pause
from countermand.agents.runtime.json_values import Json, fields, string

_FIRST_POLL, _LAST_POLL = 0.02, 1.0
"""Between polls, unless the server asks for longer."""
_LONGEST_PAUSE = 600
_PASSING = (401, 403, 408, 429)
"""Statuses that turn a request away, and say nothing of its task."""
_REPLY_SECONDS = 30


def task_in(reply: Json) -> Json | None:
    created = reply if reply.get("resultType") == "task" else fields(reply.get("task"))
    return created if string(created.get("taskId")) else None


async def responses_to(requests: object, status: Status) -> Json:
    """A stateless server's questions come in a result, and their answers go in the next request."""
    asked = {key: fields(request) for key, request in fields(requests).items()}
    for request in asked.values():
        if request.get("method") != "elicitation/create":
            raise ErrorReply(f"the tool needs {request.get('method')}, which is not offered", 0)
        if fields(request.get("params")).get("mode") not in (None, "form"):
            raise ErrorReply("the tool needs URL elicitation, which is not offered", 0)
    return {key: await status.ask(fields(each.get("params"))) for key, each in asked.items()}


class ServerTask:
    def __init__(
        self, connection: Connection, created: Json, status: Status, patience: float
    ) -> None:
        self.id: str = created["taskId"]
        self._asked_for = _interval_in(created) or 0
        self._not_before = 0.0
        self._connection = connection
        self._status = status
        self._patience = patience
        self._interval = _FIRST_POLL
        self._wake = asyncio.Event()
        self._cancel_is_due = self._is_cancelled = False
        self._answered: set[str] = set()
        self._answering: asyncio.Task[object] | None = None

    def cancel(self) -> None:
        if not self._is_cancelled:
            self._cancel_is_due = self._is_cancelled = True
            self._interval = _FIRST_POLL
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
                    silence = monotonic() - heard_at - self._asked_for
                    if is_final or silence > self._patience + _LONGEST_PAUSE:
                        raise NoAnswer(why) from None
                    if silence > self._patience:
                        self._status.doubt(why)  # The run gives the call up, and stops it.
                    self._status.progress(why)
                self._interval = min(1.5 * self._interval, _LAST_POLL)
                await pause(max(self._interval, self._asked_for), self._wake)
                await asyncio.sleep(self._not_before - monotonic())
        finally:
            await cancel_all([self._answering] if self._answering else [])

    async def _poll(self) -> Task | None:
        if self._cancel_is_due:
            with suppress(ErrorReply):  # It has ended already, as the read will show.
                await self._request("tasks/cancel")
            self._cancel_is_due = False
        task = await self._request("tasks/get")
        self._asked_for = _interval_in(task) or self._asked_for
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
            waiting = self._connection.request(
                "tasks/result", {"taskId": self.id}, Exchange(self._status)
            )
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
        exchange = Exchange(self._status)
        try:
            async with asyncio.timeout(_REPLY_SECONDS):
                params["taskId"] = self.id
                return await self._connection.request(method, params, exchange)
        except ErrorReply as error:
            if exchange.status in _PASSING:
                raise NoAnswer(str(error)) from None
            raise
        finally:
            self._not_before = monotonic() + min(exchange.retry_after, _LONGEST_PAUSE)


def _interval_in(task: Json) -> float | None:
    asked = task.get("pollIntervalMs", task.get("pollInterval"))
    return min(asked / 1000, _LONGEST_PAUSE) if isinstance(asked, int | float) else None
