"""One request to a simulated agent, and every way of answering it."""

import asyncio
import json
import re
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
_UUID, _NIL = re.compile(r"[0-9a-f-]{36}"), "0" * 36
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
        self._lines = False

    async def serve(self, content: bytes) -> None:
        agent, request = self._agent, self._request
        if await self._turned_away():
            return None
        if request.url.path.endswith(agent.deployment.card_path):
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

    async def _turned_away(self) -> bool:
        host, request = self._agent.deployment, self._request
        status, until, says_when = host.refusal
        if (left := until - time.monotonic()) > 0:
            self._log.add("throttled")
            headers = {"retry_after": f"{left + 0.001:.3f}"} if says_when else {}
            await self._json(status, {"detail": "slow down"}, **headers)
            return True
        has_query = host.query.items() <= dict(request.query_params).items()
        if not has_query or any(request.headers.get(k) != v for k, v in host.headers.items()):
            self._log.add("denied")
            await self._json(400, {"detail": "a header or a query parameter is missing"})
            return True
        return False

    @property
    def _session(self) -> str | None:
        """With no header, a request goes to an instance of its own."""
        name = self._agent.deployment.session_header
        return name and self._request.headers.get(name, str(id(self)))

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
        if agent.deployment.uuid_contexts and not _UUID.fullmatch(message.context_id or _NIL):
            raise ErrorReply("invalid", "the id of a thread must be a UUID")
        if plan.reply == "rejected":
            raise ErrorReply("invalid", "the simulated agent does not take this message")
        if plan.reply == "rate-limited" and message.id not in agent.limited:
            agent.limited.add(message.id)
            await self._json(429, {"detail": "slow down"}, retry_after="0.1")
            return None
        if plan.then == "message":
            parts = list(map(plan.chunk, range(plan.count)))
            await self._begin(200, _EVENTS if stream else _JSON)
            for some in [[p] for p in parts] if stream and plan.output == "messages" else [parts]:
                await asyncio.sleep(plan.pace)
                said = self._spelling.message("reply", "agent", some)
                result = self._spelling.tag("message", said | {"contextId": message.context_id})
                await self._write(self._frame(result) if stream else self._text(result))
            await self._write("", more=False)
            return None
        task = SimulatedTask(message, plan, self._log)
        agent.by_id[task.id], task.session = task, self._session
        return task

    async def _withhold(self, task: SimulatedTask) -> None:
        reply = task.behaviour.reply
        if reply == "internal-error":
            raise ErrorReply("internal-error")
        if reply == "http-424":
            await self._json(424, {"message": "the runtime gave an error"})
        if reply == "dropped":
            self._drop()
        if reply in ("dropped", "never", "http-424"):
            await _never()
        if reply == "late":
            with suppress(TimeoutError):
                async with asyncio.timeout(task.behaviour.reply_delay):
                    await task.may_reply.wait()

    async def _stream(
        self, task: SimulatedTask, opening: Json, events: asyncio.Queue[Status | Written]
    ) -> None:
        manner, spell = task.behaviour.stream, self._spelling.events
        self._lines = manner == "json-lines"
        await self._begin(200, "application/x-ndjson" if self._lines else _EVENTS)
        frames, over = [self._frame(opening)], False
        if manner != "buffered":
            await self._write(frames.pop())
        if task.behaviour.broken != "no":
            return await self._spoil(task, "data: ", "\n\n")
        while not over:
            event = await events.get()
            over = event.resting if isinstance(event, Status) else manner in _CUT_SHORT
            if not (over and manner == "no-end"):
                times = 2 if manner == "repeats" and isinstance(event, Written) else 1
                frames += [self._frame(each) for each in spell(task, event)] * times
            if over and manner == "lies":
                frames += map(self._frame, spell(task, replace(task.status, state="completed")))
            if over or (manner != "buffered" and (events.empty() or len(frames) >= 100)):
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
        unstored = (self._spelling.held and not task.ended) or task.behaviour.read == "no-store"
        if unstored or (task.cancels and task.behaviour.read == "not-found"):
            raise ErrorReply("not-found")
        if task.cancels and task.behaviour.read == "silence":
            await _never()
        if task.behaviour.read == "stale":
            return await self._result(self._spelling.task(task, task.first_status, []))
        return await self._stored(task)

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
            and task.session == self._session
            and time.monotonic() - task.started_at >= task.behaviour.listed_after
        ]
        await self._result({"tasks": tasks, "nextPageToken": "", "totalSize": len(tasks)})

    def _find(self, id: object) -> SimulatedTask:
        if (task := self._agent.by_id.get(str(id))) is None or task.session != self._session:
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
        return f"{self._text(result)}\n" if self._lines else f"data: {self._text(result)}\n\n"

    async def _result(self, result: Json) -> None:
        await self._json(200, self._spelling.envelope(self._body, result))

    async def _json(self, status: int, document: Json, **headers: str) -> None:
        text = json.dumps(document)
        await self._begin(status, _JSON, content_length=str(len(text)), **headers)
        await self._write(text, more=False)

    async def _begin(self, status: int, content_type: str, **headers: str) -> None:
        headers["content_type"] = content_type
        if name := self._agent.deployment.session_header:
            headers[name] = str(self._session)
        raw = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, text: str, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})
