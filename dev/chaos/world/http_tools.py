"""An MCP server over streamable HTTP: at /old with sessions, and at /new without.

`work` is ended by a notification in the old era, and by the end of its stream in the new. `release`
undoes it, but only in the session that made the call: in any other it does nothing, and says done.
"""

import asyncio
import json
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from countermand.testing.loopback import Loopback
from dev.chaos.world.work import Work

Json = dict[str, Any]

AGENTS = ("old-era", "new-era")
MANNERS = ("brisk", "slow", "drops-reply", "endless", "endless-deaf", "endless-never-answers")
_LASTS = {"brisk": 0.2, "slow": 1.5, "drops-reply": 1.5}
_DONE = {"content": [{"type": "text", "text": "done"}], "resultType": "complete"}
_FRESH = {"resultType": "complete", "ttlMs": 0, "cacheScope": "public"}
_TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("work", "release")]
_RESULTS: dict[str, Json] = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "tools", "version": "1"},
    },
    "server/discover": _FRESH
    | {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
    "tools/list": _FRESH | {"tools": _TOOLS},
}


@dataclass
class Call:
    work: Work
    manner: str
    session: str | None
    id: object
    cancelled: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def end(self, completed: bool) -> None:
        self.work.end(completed)
        self.ended.set()

    def cancel(self) -> None:
        self.cancelled = True
        if self.manner != "endless-deaf":
            self.end(completed=False)


class HttpTools(Loopback):
    def __init__(self, log: list[Work], on_release: Callable[[str], object]) -> None:
        super().__init__(self._answer)
        self.calls: list[Call] = []
        self.outages: list[float] = []
        """When each began."""
        self._sessions: set[str] = set()
        self._log = log
        self._on_release = on_release

    async def go_offline(self) -> None:
        self.outages.append(now := time.time())
        for call in self.calls:  # An answer that has just been written may never arrive.
            call.work.is_unanswered |= call.work.ended > now - 1
        await self.__aexit__()

    def forget(self) -> None:
        """As a restart does."""
        self._sessions.clear()
        for call in self.calls:
            call.end(completed=False)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            message = await request.json() if request.method == "POST" else {}
        except ClientDisconnect:
            return
        session = request.headers.get("mcp-session-id")
        if message.get("method") != "tools/call" or self._is_unknown(request, session):
            await self._at_once(request, message, session)(scope, receive, send)
            return
        mark, manner = message["params"]["arguments"]["order"].split()
        if message["params"]["name"] == "release":
            sessions = [call.session for call in self.calls if call.work.label == mark]
            if session in sessions or not sessions:
                self._on_release(f"{mark}@{session}")
            await JSONResponse(_reply(message, result=_DONE))(scope, receive, send)
            return
        work = Work(mark, pid=int(request.headers["x-worker"]), is_over_http=True)
        self._log.append(work)
        self.calls.append(call := Call(work, manner, session, message["id"]))
        if manner in _LASTS:
            asyncio.get_running_loop().call_later(_LASTS[manner], call.end, True)
        await self._stream(call, message, request, send)

    def _is_unknown(self, request: Request, session: str | None) -> bool:
        return request.url.path == "/old" and session not in self._sessions

    def _at_once(self, request: Request, message: Json, session: str | None) -> Response:
        method, headers = message.get("method", ""), {}
        if method == "initialize":
            self._sessions.add(session := uuid.uuid4().hex)
            headers["mcp-session-id"] = session
        if self._is_unknown(request, session):
            return Response(status_code=404)
        if request.method == "GET":
            return Response(status_code=405)
        if request.method == "DELETE":
            self._sessions.discard(session or "")
        named = message.get("params", {}).get("requestId")
        for call in self.calls if session else ():
            if call.session == session and (request.method == "DELETE" or call.id == named):
                call.cancel()
        if "id" not in message:
            return Response(status_code=202 if message else 200)
        return JSONResponse(_reply(message, result=_RESULTS.get(method, {})), headers=headers)

    async def _stream(self, call: Call, message: Json, request: Request, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if call.manner == "drops-reply":
            self.drop(request.scope)
        gone = asyncio.ensure_future(request.receive())
        ended = asyncio.ensure_future(call.ended.wait())
        try:
            await asyncio.wait([gone, ended], return_when=asyncio.FIRST_COMPLETED)
            if gone.done() or (call.cancelled and call.manner == "endless-never-answers"):
                call.work.is_unanswered = True
                await gone
                if call.session is None and call.manner != "drops-reply":
                    call.cancel()
                return
        finally:
            gone.cancel()
            ended.cancel()
        stopped = {"code": -32800, "message": "Request cancelled"}
        end = {"result": _DONE} if call.work.completed else {"error": stopped}
        event = f"data: {json.dumps(_reply(message, **end))}\n\n"
        await send({"type": "http.response.body", "body": event.encode()})


def _reply(request: Json, **end: object) -> Json:
    return {"jsonrpc": "2.0", "id": request["id"], **end}
