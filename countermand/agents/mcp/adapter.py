"""The adapter for MCP servers.

A call lives on the worker that made it. Its id tells another worker all that it can do about it.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from countermand.adapters import Adapter, NoEvidence, NotStarted, Request, Task
from countermand.agents.mcp.call import OUTLIVES, READ_ONLY, UNDOABLE, ToolCall
from countermand.agents.mcp.connection import GONE, NoAnswer
from countermand.agents.mcp.pool import Pool
from countermand.agents.mcp.session import Session
from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.processes import exit_records
from countermand.agents.processes.exit_records import ExitRecord
from countermand.agents.runtime.concurrency import cancel_all
from countermand.agents.runtime.json_values import Json
from countermand.model import values

_TASK = ("task:", "undoable-task:")
SAFE_TO_UNDO = (UNDOABLE, _TASK[1])
_REMEMBERED = 60.0
"""How long an ended call can still be read."""
_REMEMBERED_DEFERRED = 86400.0
"""Its run may have closed long before, and a follow-up asks ever less often."""
_LOOK_AGAIN = 0.1
_PARTING = 1.5
"""The time that calls get to stop when their worker does."""
_LOST = "the worker that made the call was lost"


@dataclass(frozen=True)
class SessionRequest(Request):
    session: str | None = None
    has_undo: bool = False


class MCPAdapter(Adapter):
    kind = "mcp"
    local = True
    settings: MCPSettings

    def __init__(self, settings: MCPSettings) -> None:
        super().__init__(settings)
        self.sessions: dict[str, Session] = {}
        self._pool = Pool(settings)
        self._calls: dict[str, ToolCall] = {}
        self._ids: dict[str, str] = {}
        """By key. The first id that is given out for a call stands."""

    @property
    def has_sessions(self) -> bool | None:
        return self._pool.has_sessions

    async def learn(self) -> None:
        try:
            await self._pool.learn()
        except NoAnswer as error:
            raise NotStarted(str(error)) from None

    def open_session(self, record: values.Session) -> None:
        self.sessions[record.id] = Session(record, self._pool)

    async def end_session(self, id: str) -> None:
        """A call that was let finish, or whose late answer would be evidence, gets some time."""
        if (session := self.sessions.get(id)) is None:
            return
        calls = {call for call in self._calls.values() if call in session.calls}
        for call in calls:
            if call.is_cancelled:
                call.cancel(keeps_session=False)
        await _ended(calls, self.settings.keep_session)
        del self.sessions[id]
        await _stop(calls)
        session.close()

    def made(self, key: str, task_id: str | None) -> ToolCall | None:
        return self._calls.get(key) or self._calls.get(task_id or "")

    async def until_deferred(self, key: str, keeps_session: bool | None) -> None:
        """Returns only if the call's stop has to wait for the end of its session."""
        while (call := self._calls.get(key)) is None:
            await asyncio.sleep(_LOOK_AGAIN)
        call.cancel(keeps_session)
        await call.deferred.wait()

    async def start(self, request: Request) -> str:
        tool, arguments = _tool_call(request)
        key, call = request.key, ToolCall(self.settings, self._pool, request.key)
        if isinstance(request, SessionRequest):
            call.session = self.sessions.get(request.session or "")
            if request.session and self.has_sessions and call.session is None:
                raise NotStarted(GONE)  # It has ended this very moment.
            call.has_undo = request.has_undo
        call.start(tool, arguments)
        self._keep(key, call)
        if self.settings.is_a_command:
            await exit_records.prune_if_due()
        try:
            await call.accepted()
        except NotStarted:
            if key not in self._ids:  # Or else `find` has named it, and a read says why it ended.
                raise
        if call.task and call.outlives_worker:
            return self._name(key, call, _TASK[call.undo_is_safe] + call.task.id)
        return self._name(key, call, call.id)

    async def find(self, key: str) -> str | None:
        if call := self._calls.get(key):
            return self._name(key, call, call.id)
        return next(filter(self._record, (READ_ONLY + key, UNDOABLE + key, key)), None)

    async def read(self, task_id: str) -> Task:
        if call := self._call(task_id):
            if task_id.startswith(_TASK) and call.status.is_in_doubt:
                del self._calls[task_id]  # The next read asks the server again.
            return call.status.read()
        if task_id.startswith(READ_ONLY):
            return Task(state="failed", detail=f"{_LOST}; the call is not repeated")
        if (record := self._record(task_id.removeprefix(UNDOABLE))) is None:
            raise NoEvidence("no worker holds the call any more, and MCP cannot look one up")
        if not record.gone:
            raise ConnectionError(f"{_LOST}, and the server's process is not known to be gone")
        detail = f"{_LOST}, and the server's processes were killed; the call is not repeated"
        unclean = OUTLIVES if record.durable else None
        return Task(state="failed", detail=detail, killed=True, unclean=unclean)

    def stream(self, task_id: str) -> AsyncIterator[Task]:
        return self._calls[task_id].status.changes()

    async def answer(self, task_id: str, request: Request) -> None:
        if (call := self._call(task_id)) is None:
            raise NoEvidence(f"the answer cannot be delivered: {_LOST}")
        await call.status.answer(request.text if request.data is None else request.data)

    async def cancel(self, task_id: str, keeps_session: bool | None = None) -> None:
        if call := self._call(task_id):
            call.cancel(keeps_session)

    async def kill(self, task_id: str) -> None:
        if call := self._calls.get(task_id):
            call.kill()

    async def aclose(self) -> None:
        ours = {call for id, call in self._calls.items() if not id.startswith(_TASK)}
        ours -= {call for id, call in self._calls.items() if id.startswith(_TASK)}
        await _stop(ours)
        await cancel_all([call.running for call in self._calls.values()])
        for session in self.sessions.values():
            session.close()
        await self._pool.aclose()

    def _name(self, key: str, call: ToolCall, id: str) -> str:
        id = self._ids.setdefault(key, id)
        self._calls[id] = call
        return id

    def _call(self, id: str) -> ToolCall | None:
        if id.startswith(_TASK) and id not in self._calls:
            call = ToolCall(self.settings, self._pool, id)
            call.resume(id.partition(":")[2], undo_is_safe=id.startswith(SAFE_TO_UNDO))
            self._keep(id, call)
        return self._calls.get(id)

    def _keep(self, key: str, call: ToolCall) -> None:
        def forget() -> None:
            for id in (key, self._ids.pop(key, key)):
                if self._calls.get(id) is call:
                    del self._calls[id]
            for name in (key, call.id):
                if record := self._record(name):
                    record.unshare()

        def forget_later(_: object) -> None:
            delay = _REMEMBERED_DEFERRED if call.was_deferred else _REMEMBERED
            asyncio.get_running_loop().call_later(delay, forget)

        self._calls[key] = call
        call.running.add_done_callback(forget_later)

    def _record(self, key: str) -> ExitRecord | None:
        return exit_records.find(key) if self.settings.is_a_command else None


async def _stop(calls: set[ToolCall]) -> None:
    for call in calls:
        call.has_undo = False
        call.cancel(keeps_session=False)
    await _ended(calls, _PARTING)


async def _ended(calls: set[ToolCall], seconds: float) -> None:
    if calls:
        await asyncio.wait([call.running for call in calls], timeout=seconds)


def _tool_call(request: Request) -> tuple[str, Json]:
    message = request.data
    with suppress(ValueError):
        message = json.loads(request.text) if message is None else message
    match message:
        case {"tool": str(tool), **rest} if rest.keys() <= {"arguments"}:
            if isinstance(arguments := rest.get("arguments") or {}, dict):
                return tool, arguments
    raise NotStarted('a message for an MCP server is {"tool": NAME, "arguments": {...}}')
