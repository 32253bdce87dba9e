"""One request to a simulated agent, and every way of answering it."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from starlette.requests import Request
from starlette.types import Send

from countermand.testing.a2a.dialects import ErrorReply, Json
from countermand.testing.a2a.state import AgentState
from countermand.testing.a2a.task import Message, SimulatedTask, Status, Written

_JSON, _EVENTS = "application/json", "text/event-stream"
_CUT_SHORT = ("hangs", "ends-early", "breaks", "lies")


async def _never() -> NoReturn:
    while True:
        await asyncio.Future()


class Exchange:
    """It is cancelled when the client goes away."""

    def __init__(
        self, agent: AgentState, request: Request, send: Send, drop: Callable[[], None]
    ) -> None:
        self._agent = agent
        self._spelling = agent.spelling
        self._log = agent.journal
        self._request = request
        self._send = send
        self._drop = drop
        self._body: Json = {}

    async def serve(self, content: bytes) -> None:
        agent, request = self._agent, self._request
        if request.url.path.endswith("/.well-known/agent-card.json"):
            self._log.add("card")
            return await self._json(200, agent.card(str(request.base_url).rstrip("/")))
        if agent.token and request.headers.get("authorization") != f"Bearer {agent.token}":
            self._log.add("denied")
            return await self._json(401, {"detail": "a bearer token is required"})
        try:
            try:
                self._body = dict(json.loads(content or "{}"))
                asked = self._spelling.route(request, self._body)
                sends = asked.operation in ("send", "stream")
                message = self._spelling.read_message(asked.params) if sends else None
            except (ValueError, KeyError, TypeError, AttributeError):
                raise ErrorReply("invalid", "the request is malformed") from None
            if message:
                await self._message(message, asked.params, asked.operation == "stream")
            else:
                handlers = {"get": self._get, "cancel": self._cancel, "list": self._list}
                await handlers[asked.operation](asked.params)
        except ErrorReply as refuse:
            await self._json(*self._spelling.error(self._body, refuse))
        return None

    # Operations

    async def _message(self, message: Message, params: Json, stream: bool) -> None:
        agent = self._agent
        if stream and not agent.streaming:
            raise ErrorReply("unsupported")
        self._log.add("send", message.task_id, message.text, message.metadata)
        if message.task_id:
            task = self._find(message.task_id)
            if task.ended:
                raise ErrorReply("unsupported", "the task has ended")
            task.answer(message)
        elif started := await self._start(message, stream):
            task = started
        else:
            return
        events: asyncio.Queue[Status | Written] = asyncio.Queue()
        opening = self._spelling.opening(task)
        task.streams.add(events)
        try:
            if not message.task_id:
                await self._withhold(task)
            task.note("replied")
            if stream:
                await self._stream(task, opening, events)
                return
            while self._spelling.waits(params) and not task.status.resting:
                await events.get()
            await self._stored(task, tagged=True)
        except asyncio.CancelledError:
            task.note("disconnected")
            if stream and self._spelling.held:
                task.stop()
            raise
        finally:
            task.streams.discard(events)

    async def _start(self, message: Message, stream: bool) -> SimulatedTask | None:
        """Start a task, or else answer the request."""
        agent = self._agent
        plan = agent.behaviour_for(message.text)
        if message.context_id and not agent.keeps_context:
            raise ErrorReply("invalid", "contextId is chosen by the server")
        if plan.reply == "rejected":
            raise ErrorReply("invalid", "the simulated agent does not take this message")
        if plan.reply == "rate-limited" and message.id not in agent.limited:
            agent.limited.add(message.id)
            await self._json(429, {"detail": "slow down"}, retry_after="0.1")
            return None
        if plan.then == "message":
            said = self._spelling.message(
                "reply", "agent", list(map(plan.chunk, range(plan.count)))
            )
            result = self._spelling.tag("message", said | {"contextId": message.context_id})
            await self._begin(200, _EVENTS if stream else _JSON)
            await self._write(self._frame(result) if stream else self._text(result), more=False)
            return None
        task = SimulatedTask(message, plan, self._log)
        agent.by_id[task.id] = task
        return task

    async def _withhold(self, task: SimulatedTask) -> None:
        reply = task.behaviour.reply
        if reply == "internal-error":
            raise ErrorReply("internal-error")
        if reply == "dropped":
            self._drop()
        if reply in ("dropped", "never"):
            await _never()
        if reply == "late":
            with suppress(TimeoutError):
                async with asyncio.timeout(task.behaviour.reply_delay):
                    await task.may_reply.wait()

    async def _stream(
        self, task: SimulatedTask, opening: Json, events: asyncio.Queue[Status | Written]
    ) -> None:
        manner, spell = task.behaviour.stream, self._spelling.events
        await self._begin(200, _EVENTS)
        await self._write(self._frame(opening))
        if task.behaviour.broken != "no":
            return await self._spoil(task, "data: ", "\n\n")
        frames, over = [], False
        while not over:
            event = await events.get()
            over = event.resting if isinstance(event, Status) else manner in _CUT_SHORT
            if not (over and manner == "no-end"):
                times = 2 if manner == "repeats" and isinstance(event, Written) else 1
                frames += [self._frame(each) for each in spell(task, event)] * times
            if over and manner == "lies":
                frames += map(self._frame, spell(task, replace(task.status, state="completed")))
            if over or events.empty() or len(frames) >= 100:
                await self._write("".join(frames))
                frames = []
        if manner == "breaks":
            self._drop()
        if manner in ("breaks", "hangs"):
            await _never()
        return await self._write("", more=False)

    async def _get(self, params: Json) -> None:
        task = self._find(params.get("id"))
        task.note("get")
        unstored = self._spelling.held and not task.ended
        if unstored or (task.cancels and task.behaviour.read == "not-found"):
            raise ErrorReply("not-found")
        if task.cancels and task.behaviour.read == "silence":
            await _never()
        await self._stored(task)

    async def _cancel(self, params: Json) -> None:
        task = self._find(params.get("id"))
        task.cancels.append(params.get("metadata"))
        task.note("cancel", params.get("metadata"))
        way = task.behaviour.on_cancel
        if task.ended and not self._spelling.held:
            raise ErrorReply("not-cancelable")
        if way == "stop-when-asked-again":
            way = "stop" if len(task.cancels) > 1 else "keep-working"
        if way.startswith("stop"):
            task.stop(after=task.behaviour.stop_delay if way == "stop-slowly" else 0)
        elif way == "complete":
            task.stop("completed")
        elif way == "pretend":
            task.show("canceled")
        elif way == "block":
            await asyncio.wait([task.work])
        if way in ("silence", "stop-silently"):
            await _never()
        if way in ("internal-error", "unsupported", "not-cancelable", "not-found"):
            raise ErrorReply(way)
        if way == "stop-with-error":
            raise ErrorReply("internal-error")
        says_so = way == "keep-working" or self._spelling.held
        status = replace(task.status, state="canceled") if says_so else task.status
        await self._result(self._spelling.task(task, status, task.chunks))

    async def _list(self, params: Json) -> None:
        self._log.add("list", detail=params.get("contextId"))
        if not self._agent.listing:
            raise ErrorReply("unsupported")
        tasks = [
            self._spelling.task(task, task.status, [])
            for task in self._agent.by_id.values()
            if params.get("contextId") in (None, task.context_id)
            and time.monotonic() - task.started_at >= task.behaviour.listed_after
        ]
        await self._result({"tasks": tasks, "nextPageToken": "", "totalSize": len(tasks)})

    def _find(self, id: object) -> SimulatedTask:
        if (task := self._agent.by_id.get(str(id))) is None:
            raise ErrorReply("not-found")
        return task

    # Replies

    async def _stored(self, task: SimulatedTask, tagged: bool = False) -> None:
        if task.behaviour.broken != "no" and not task.ended:
            await self._begin(200, "text/html" if task.behaviour.broken == "html" else _JSON)
            return await self._spoil(task, "", "")
        chunks = task.chunks
        if task.ended:
            chunks = {"doubled": chunks + chunks[-1:], "dropped": []}.get(
                task.behaviour.read, chunks
            )
        stored = self._spelling.task(task, task.status, chunks)
        return await self._result(self._spelling.tag("task", stored) if tagged else stored)

    async def _spoil(self, task: SimulatedTask, before: str, after: str) -> None:
        way = task.behaviour.broken
        odd = self._text(self._spelling.task(task, replace(task.status, state="pondering"), []))
        if way == "endless":
            await self._write(before + '{"result": "')
            while True:
                await self._write("x" * 65536)
                await asyncio.sleep(0)
        spoilt = {"html": "<html><body>Sign in</body></html>", "truncated": odd[: len(odd) // 2]}
        await self._write(before + spoilt.get(way, odd) + after, more=False)

    def _text(self, result: Json) -> str:
        return json.dumps(self._spelling.envelope(self._body, result))

    def _frame(self, result: Json) -> str:
        return f"data: {self._text(result)}\n\n"

    async def _result(self, result: Json) -> None:
        await self._json(200, self._spelling.envelope(self._body, result))

    async def _json(self, status: int, document: Json, **headers: str) -> None:
        text = json.dumps(document)
        await self._begin(status, _JSON, content_length=str(len(text)), **headers)
        await self._write(text, more=False)

    async def _begin(self, status: int, content_type: str, **headers: str) -> None:
        headers["content_type"] = content_type
        raw = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, text: str, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})
