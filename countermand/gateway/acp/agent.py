"""The agent's end of one connection: the handshake, the sessions, and the parting.

It speaks plain JSON over the SDK's connection. The SDK's typed agents do not know
`idempotencyKey`, and let a key of `_meta` override a parameter, which can lose a cancel.
"""

import asyncio
import uuid
from contextlib import suppress
from typing import Any

from acp import RequestError
from acp.connection import Connection, StreamDirection, StreamEvent

from countermand.agents.acp.session import IMPLEMENTATION
from countermand.agents.runtime.json_values import Json, fields, string
from countermand.gateway.acp import requests
from countermand.gateway.acp.editor import Editor
from countermand.gateway.acp.requests import read
from countermand.gateway.acp.session import Session
from countermand.gateway.acp.turn import Service, Turn
from countermand.gateway.runs import RECORD_SECONDS, check_recorded
from countermand.model.errors import UsageError, clip
from countermand.model.messages import CLIENT_REQUESTED
from countermand.model.values import Reason

_INVALID_REQUEST = -32600
_INVALID_PARAMS = -32602
_NOT_FOUND = -32002

# The longest waits at the parting, in seconds.
_SETTLE = 60.0
_LAST_REPLIES = 1.0


class Agent:
    def __init__(
        self, service: Service, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._service = service
        self._connection = Connection(
            self._handle, writer, reader, observers=[self._count], listening=False
        )
        self._version = 0
        self._forms = False
        self._by: str | None = None
        self._sessions: dict[str, Session] = {}
        self._parting = False
        self._owed = 0
        self._answered = asyncio.Event()
        self._answered.set()

    async def serve(self, stop: asyncio.Event) -> None:
        """Serve until the editor leaves or `stop` is set. Either cancels every run.

        Raises Unavailable if a cancel could not be recorded.
        """
        listening = asyncio.create_task(self._listen())
        stopping = asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([listening, stopping], return_when=asyncio.FIRST_COMPLETED)
            note = "the editor left" if listening.done() else "the agent was told to exit"
            turns = self._part(Reason(code=CLIENT_REQUESTED, by=self._by, note=note))
            await _within(RECORD_SECONDS, [turn.recorded for turn in turns])
            # The wind-down goes on without us. It is awaited only for an editor that listens.
            settling = asyncio.create_task(_within(_SETTLE, [turn.ended for turn in turns]))
            await asyncio.wait([listening, settling], return_when=asyncio.FIRST_COMPLETED)
            settling.cancel()
            await _within(_LAST_REPLIES, [self._answered])
        finally:
            for session in self._sessions.values():
                session.abandon()
            listening.cancel()
            stopping.cancel()
            await self._connection.close()
        check_recorded([turn.run.id for turn in turns if not turn.recorded.is_set()])

    async def _listen(self) -> None:
        with suppress(ConnectionError):
            await self._connection.main_loop()

    def _part(self, reason: Reason) -> list[Turn]:
        self._parting = True
        return [turn for session in self._sessions.values() for turn in session.cancel(reason)]

    def _count(self, event: StreamEvent) -> None:
        incoming = event.direction == StreamDirection.INCOMING
        if "id" in event.message and incoming == (event.message.get("method") is not None):
            self._owed += 1 if incoming else -1
            self._answered.clear() if self._owed else self._answered.set()

    async def _handle(self, method: str, params: Any, is_notification: bool) -> Json | None:
        try:
            if not is_notification:
                return await self._answer(method, params)
            if method == "session/cancel":
                cancel = read(requests.InSession, params)
                if session := self._sessions.get(cancel.session_id):
                    session.cancel(cancel.reason(self._by))
        except UsageError as error:
            if not is_notification:
                raise RequestError(_INVALID_PARAMS, str(error)) from None
        return None

    async def _answer(self, method: str, params: Any) -> Json:
        if (method == "initialize") == bool(self._version):
            raise RequestError(_INVALID_REQUEST, "send initialize first, and only once")
        match method:
            case "initialize":
                return self._initialize(read(requests.Initialize, params))
            case "session/new":
                return self._open(read(requests.NewSession, params))
            case "session/prompt" if self._parting:
                raise RequestError.request_cancelled()
            case "session/prompt":
                prompt = read(requests.Prompt, params)
                return await self._session(prompt.session_id, active=True).prompt(prompt)
            case "session/close":
                return await self._close(read(requests.InSession, params))
            case "session/list" if self._version == 2:
                cwd = read(requests.ListSessions, params).cwd
                found = [(id, s.cwd) for id, s in self._sessions.items() if cwd in (None, s.cwd)]
                return {"sessions": [{"sessionId": id, "cwd": at} for id, at in reversed(found)]}
            case "session/resume" if self._version == 2:
                session = self._session(read(requests.Resume, params).session_id)
                session.active = True
                await session.editor.update("state_update", session.editor.state)
                return {}
        raise RequestError.method_not_found(method)

    def _initialize(self, hello: requests.Initialize) -> Json:
        self._version = 2 if hello.protocol_version >= 2 else 1
        offered = fields(hello.capabilities if self._version == 2 else hello.client_capabilities)
        self._forms = fields(offered.get("elicitation")).get("form") is not None
        self._by = clip(string(fields(hello.info or hello.client_info).get("name")), 200) or None
        info = {**IMPLEMENTATION, "title": self._service.delegation.name}
        # Killing this process stops no run, and a client that counts on a kill must know that.
        common = {"protocolVersion": self._version, "_meta": {"countermand": {"durable": True}}}
        if self._version == 2:
            return {**common, "info": info, "capabilities": {"session": {}}}
        capabilities: Json = {"sessionCapabilities": {"close": {}}}
        return {**common, "agentInfo": info, "agentCapabilities": capabilities}

    def _open(self, request: requests.NewSession) -> Json:
        id = uuid.uuid4().hex
        editor = Editor(self._connection, id, self._version, self._forms)
        self._sessions[id] = Session(self._service, editor, request.cwd, self._by)
        return {"sessionId": id}

    async def _close(self, request: requests.InSession) -> Json:
        if session := self._sessions.get(request.session_id):
            session.active = False
            for turn in session.cancel(request.reason(self._by, "the session was closed")):
                await turn.ended.wait()
        return {}

    def _session(self, id: str, active: bool = False) -> Session:
        session = self._sessions.get(id)
        if session is None or (active and not session.active):
            message = f"there is no open session {clip(id, 80)!r}; open one with session/new"
            raise RequestError(_NOT_FOUND, message)
        return session


async def _within(seconds: float, events: list[asyncio.Event]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            for event in events:
                await event.wait()
