"""One tool call, from its start to the evidence that it has ended.

Only these are evidence: a result; an error from the server before any cancel; error -32800; a
task's status; and the exit of a process that is ours. That exit ends a session too, so while the
session is needed, a call that has been told to stop waits for it.
"""

import asyncio
import difflib
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from typing import Any

from mcp import types

from countermand.adapters import NotStarted, Task
from countermand.agents.mcp.connection import CANCELLED, Connection, ErrorReply, NeverLeft, NoAnswer
from countermand.agents.mcp.exchange import Exchange
from countermand.agents.mcp.pool import Pool
from countermand.agents.mcp.results import progress_text, task_of
from countermand.agents.mcp.session import Session
from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.mcp.status import Status
from countermand.agents.mcp.stdio import ServerProcess
from countermand.agents.mcp.tasks import ServerTask, responses_to, task_in
from countermand.agents.processes.exit_records import ExitRecord
from countermand.agents.runtime.concurrency import cancel_all
from countermand.agents.runtime.json_values import Json, fields
from countermand.model.errors import clip, describe

READ_ONLY, UNDOABLE = "read-only:", "undoable:"
"""How the id of a call begins if it changes nothing, or its undo is safe however far it got."""
OUTLIVES = "the server's process is gone, but it said that its work goes on without it"
_NOT_TRUSTED = (
    "its task reads cancelled, which in MCP 2025-11-25 it may do while its work goes on; if this "
    "server's does not, say `trust_cancelled: true` in the config"
)
_TASK_SECONDS = 1.0
"""How long a server that has tasks gets to make one of a call."""
_LISTEN_SECONDS = 600
"""How long a late answer to a cancelled call is waited for."""
_ROUND_SECONDS = 0.1


class ToolCall:
    def __init__(self, settings: MCPSettings, pool: Pool, key: str) -> None:
        self.id = key
        self.status = Status()
        self.task: ServerTask | None = None
        self.session: Session | None = None
        self.has_undo = self.was_deferred = False
        self.undo_is_safe = False
        """However far it got, as the config says."""
        self.is_refused = False
        """It was never sent, or the server turned it down before any cancel."""
        self.is_unchanged = False
        """It has ended, and is known to have changed nothing."""
        self.deferred = asyncio.Event()
        """It has been told to stop, and nothing more is done while its session is needed."""
        self._settings = settings
        self._pool = pool
        self._key = key
        self._connection: Connection | None = None
        self._exchange = Exchange(self.status)
        self._keeps_session: bool | None = None
        self._is_told = self._asks_for_task = self._fails_whole = self._has_requested = False
        self.is_read_only = self._is_durable = self._may_be_a_task = False
        self._is_at_work = False
        """False before the call is sent, and while a stateless one waits for its answers."""
        self._sent, self._replied = asyncio.Event(), asyncio.Event()
        self._cancelled, self._killed = asyncio.Event(), asyncio.Event()

    def start(self, tool: str, arguments: Json) -> None:
        self.is_read_only = tool in self._settings.read_only
        self.undo_is_safe = tool in self._settings.undo_after_error
        self._fails_whole = tool in self._settings.unchanged_after_error
        self.id = (READ_ONLY if self.is_read_only else UNDOABLE * self.undo_is_safe) + self._key
        if self.session:
            self.session.calls.add(self)
        self._begin(self._call(tool, arguments))

    def resume(self, task_id: str, undo_is_safe: bool) -> None:
        """Follow a task that another worker's call made."""
        self.undo_is_safe = undo_is_safe
        self._is_at_work = self._may_be_a_task = True
        self._sent.set()
        self._begin(self._resume(task_id))

    async def accepted(self) -> None:
        """Wait until it is sent, and is a task if it is to be one. Raises NotStarted."""
        await _first(self.running, self._sent.wait())
        if not self._sent.is_set():
            raise NotStarted(self.status.read().detail or "it was cancelled before it was sent")
        await self._becomes_a_task()

    @property
    def outlives_worker(self) -> bool:
        connection = self._connection
        return bool(self.task and connection and connection.is_stateless and not connection.process)

    @property
    def was_sent(self) -> bool:
        return self._sent.is_set()

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    def cancel(self, keeps_session: bool | None = None) -> None:
        """With `keeps_session` unknown, a session is kept if it has any state."""
        if keeps_session is not None:
            self._keeps_session = keeps_session
        if not self._spares_session():
            self.deferred.clear()
        self._cancelled.set()
        if self.task:
            self._is_told = True
            self.task.cancel()

    def kill(self) -> None:
        self._killed.set()

    def _begin(self, work: Coroutine[Any, Any, Task]) -> None:
        self._work = asyncio.create_task(work)
        self.running = asyncio.create_task(self._run())

    # The call

    async def _call(self, name: str, arguments: Json) -> Task:
        connection = await self._connect()
        params: Json = {"name": name, "arguments": arguments}
        if self.session and name not in connection.tools:
            await connection.list_tools()  # An earlier call may have added it.
        elif self.session and self.session.has_state and connection.has_stale_tools:
            await self._refresh_tools(connection)
        if (tool := connection.tools.get(name)) is None:
            return Task(state="failed", detail=_unknown(name, connection.tools))
        self._prepare(connection, tool)
        if isinstance(required := tool.input_schema.get("required"), list):
            self._fails_whole |= any(str(each) not in arguments for each in required)
        if self._may_be_a_task and not connection.is_stateless:
            params["task"], self._asks_for_task = {}, True
        again: Json = {}
        while not self._cancelled.is_set():
            self._sent.set()
            reply = await self._send(connection, params | again)
            if created := task_in(reply):
                return await self._follow(connection, created)
            self._replied.set()
            if (kind := reply.get("resultType") or "complete") == "complete":
                return task_of(reply)
            if kind != "input_required":
                raise NoAnswer(
                    f"the server gave a result of the unknown type {clip(repr(kind), 60)}"
                )
            self._is_at_work = self._is_durable
            if self._cancelled.is_set():
                break
            again = {} if (state := reply["requestState"]) is None else {"requestState": state}
            again["inputResponses"] = await responses_to(reply.get("inputRequests"), self.status)
            await asyncio.sleep(0 if again["inputResponses"] else _ROUND_SECONDS)
        raise NoAnswer("it was cancelled")

    async def _refresh_tools(self, connection: Connection) -> None:
        """A server that is at work on another call may be slow to answer. The old list will do."""
        if len(connection.callers) == 1:
            with suppress(NoAnswer):
                await connection.list_tools()

    async def _send(self, connection: Connection, params: Json) -> Json:
        """Once more, if the server turned it away for its headers or it can do no harm."""
        try:
            return await self._request(connection, params)
        except ErrorReply as error:
            if error.code != types.HEADER_MISMATCH or self.is_cancelled:
                raise
            self._is_at_work = False
            await connection.list_tools()
        except NoAnswer:
            is_broken = connection.is_stateless and not (connection.process or self._exchange.fault)
            if not (is_broken and self.is_read_only):
                raise
        if self.is_cancelled:
            raise NoAnswer("it was cancelled")
        return await self._request(connection, params)

    async def _request(self, connection: Connection, params: Json) -> Json:
        is_first, self._has_requested = not self._has_requested, True
        self._is_at_work = True
        self._replied.clear()
        connection.listeners.pop(self._exchange.id, None)
        self._exchange = Exchange(self.status)
        connection.listeners[self._exchange.id] = self._on_progress
        try:
            return await connection.request("tools/call", params, self._exchange)
        except NeverLeft:
            if is_first and not self.is_read_only:
                self._is_at_work = False
                self._sent.clear()
            raise

    async def _tell(self, connection: Connection) -> None:
        """A notification may name neither a call that is to be a task, nor one that is over."""
        if not (self._asks_for_task or self._replied.is_set()):
            await connection.cancel_call(self._exchange)

    async def _resume(self, task_id: str) -> Task:
        return await self._follow(await self._connect(), {"taskId": task_id})

    async def _connect(self) -> Connection:
        self._connection = await (self.session.connect() if self.session else self._pool.take())
        self._connection.callers.append(self.status)
        return self._connection

    def _prepare(self, connection: Connection, tool: types.Tool) -> None:
        self._may_be_a_task = connection.may_run_as_task(tool)
        self._is_durable = fields(fields(tool.meta).get("countermand")).get("durable") is True
        if process := connection.process:
            for name in dict.fromkeys((self.id, self._key)):  # A look-up has only the key.
                ExitRecord(name).share(process.record)
            if self._is_durable:
                process.record.mark_durable()

    async def _follow(self, connection: Connection, created: Json) -> Task:
        self.task = ServerTask(connection, created, self.status, self._settings.patience)
        self._replied.set()
        if self._cancelled.is_set():
            self.cancel()
        return await self.task.follow()

    async def _on_progress(self, progress: float, total: float | None, message: str | None) -> None:
        if self._connection:
            self.status.progress(self._connection.scrubbed(progress_text(progress, total, message)))

    async def _becomes_a_task(self) -> None:
        if self._may_be_a_task:
            await _first(self._work, self._replied.wait(), seconds=_TASK_SECONDS)

    # Its end

    async def _run(self) -> None:
        is_reusable = False
        try:
            await _first(self._work, self._cancelled.wait())
            if is_stopped := self._cancelled.is_set():
                await self._stop()
            await cancel_all([self._work])
            end, why = self._answer(is_stopped)
            process = self._connection and self._connection.process
            is_reusable = not (end is None or is_stopped or (process and self._broke_off(end)))
            if process and (self._needs_exit(end) if self.session else not is_reusable):
                end = await self._end_process(process, end, why, is_stopped)
            elif end is None and not is_stopped and not self.task and self._connection:
                await self._tell(self._connection)
            self._conclude(end, why, is_stopped)
        finally:
            await cancel_all([self._work])
            if self._connection:
                self._connection.callers.remove(self.status)
                self._connection.listeners.pop(self._exchange.id, None)
            if self.session:
                self.session.calls.discard(self)
            elif self._connection:
                (self._pool.give_back if is_reusable else self._pool.discard)(self._connection)

    async def _stop(self) -> None:
        """Tell the server, and wait for as long as evidence may come."""
        was_asking = self.status.stopping()
        if self._work.done() or not self._is_at_work:
            return
        await self._becomes_a_task()  # Or else the task's id would be lost with the call.
        process, limit = (
            self._connection and self._connection.process,
            self._settings.cancel_timeout,
        )
        needs_answer = not self.undo_is_safe or (process and self.session)
        if self.has_undo and needs_answer and not (self.task or was_asking):
            # Once told, it would never answer. Its undo needs that answer, or its process to live.
            await _first(self._work, self._killed.wait(), seconds=limit)
        if (connection := self._connection) is None or self._work.done():
            await _first(self._work)
            return
        if not self.task:
            self._is_told = True
            await self._tell(connection)
        if process:
            await self._stop_process(process, limit)
        elif self.task:
            await _first(self._work)
        elif connection.is_stateless or self.is_read_only:
            await _first(self._work, seconds=_ROUND_SECONDS)
        else:
            await _first(self._work, self._killed.wait(), seconds=limit)
            if not self._work.done():
                self.status.doubt("the cancel was sent, and the server has not answered the call")
                await _first(self._work, seconds=_LISTEN_SECONDS)

    async def _stop_process(self, process: ServerProcess, limit: float) -> None:
        if self.task:
            await _first(self._work, self._killed.wait(), seconds=limit)
        while self.session:
            if self._spares_session():
                await asyncio.sleep(_ROUND_SECONDS)
            if not self._needs_exit(self._answer(True)[0] if self._work.done() else None):
                return
            if not (self._spares_session() and process.is_alive):
                break
            self.was_deferred = True
            self.deferred.set()
        self.deferred.clear()
        process.ask_to_exit()
        limit = min(limit, _TASK_SECONDS) if self.task else limit
        await _first(process.exited(), self._killed.wait(), seconds=limit)
        await _first(self._work, seconds=_ROUND_SECONDS)

    def _spares_session(self) -> bool:
        if self.session is None:
            return False
        is_needed = self.session.has_state if self._keeps_session is None else self._keeps_session
        return is_needed or not all(call.is_cancelled for call in self.session.calls)

    def _needs_exit(self, end: Task | None) -> bool:
        """Of a session's process. One that is on its way out is seen to the end."""
        assert self._connection is not None
        owes_undo = self.has_undo and self.undo_is_safe
        if end is not None and end.state == "canceled" and self.task and not owes_undo:
            return not (self.is_read_only or self._spares_session())  # It is the surer evidence.
        return not self._connection.is_alive or (end is None and not self.is_read_only)

    def _answer(self, is_stopped: bool) -> tuple[Task | None, str]:
        """The end that the server has shown, or else why there is none."""
        error = None if self._work.cancelled() else self._work.exception()
        if not self._work.cancelled() and error is None:
            end = self._work.result()
            is_doubtful = end.state == "canceled" and not self._trusts_cancelled
            return (None, _NOT_TRUSTED) if is_doubtful else (end, end.detail or "")
        why = "the call was cancelled, and MCP does not say whether a cancelled tool has stopped"
        if error is not None and not self._is_told:
            why = str(error) if isinstance(error, NoAnswer | ErrorReply) else describe(error)
        is_shown = isinstance(error, ErrorReply) and (error.code == CANCELLED or not self._is_told)
        return (_ended(why, is_stopped) if is_shown or not self._is_at_work else None), why

    @property
    def _trusts_cancelled(self) -> bool:
        is_new = self._connection is not None and self._connection.is_stateless
        return is_new or self._settings.trust_cancelled

    def _is_turned_down(self) -> bool:
        if self._work.cancelled() or self._is_told:
            return False
        if (error := self._work.exception()) is None:
            return self._work.result().state == "failed"
        return isinstance(error, ErrorReply) and error.code != CANCELLED

    def _may_have_begun(self) -> bool:
        """Of a call that was answered with an error, which seldom says how far it got."""
        code = getattr(self._work.exception(), "code", None)
        is_invalid = code in (types.METHOD_NOT_FOUND, types.INVALID_PARAMS, types.HEADER_MISMATCH)
        return not (is_invalid or self._fails_whole)

    def _broke_off(self, end: Task) -> bool:
        """A tool that has timed out, say, may have left a thread at work."""
        has_failed = end.state == "failed" and self.was_sent
        return has_failed and not self.is_read_only and self._may_have_begun()

    async def _end_process(
        self, process: ServerProcess, end: Task | None, why: str, is_stopped: bool
    ) -> Task | None:
        killed = await process.end()
        if end is not None and self._broke_off(end) and not process.gone:
            return None
        if end is None and process.gone:
            end = _ended(why, is_stopped)
            end.unclean = OUTLIVES if self._is_durable else None
        if end and end.state == "canceled":
            end.killed = killed
        return end

    def _conclude(self, end: Task | None, why: str, is_stopped: bool) -> None:
        if end is None and self.is_read_only:
            end = _ended(why, is_stopped)
        if end is None:
            self.status.doubt(why if is_stopped else f"{why}; the tool may be running still")
            return
        self.is_refused = not self.was_sent or self._is_turned_down()
        failed_whole = self.is_refused and not (self.was_sent and self._may_have_begun())
        self.is_unchanged = failed_whole or self.is_read_only
        if self.session and self._sent.is_set() and not self.session.is_lost:
            self.session.has_state = True
        self.status.end(end)


def _ended(why: str, is_stopped: bool) -> Task:
    return Task(state="canceled") if is_stopped else Task(state="failed", detail=why)


def _unknown(name: str, tools: dict[str, types.Tool]) -> str:
    near = difflib.get_close_matches(name, tools, 1)
    advice = f"did you mean {near[0]}?" if near else f"it has: {clip(', '.join(tools), 500)}"
    return f"the server has no tool {clip(name, 100)!r}; {advice}"


async def _first(*waits: Awaitable[object], seconds: float | None = None) -> None:
    """Wait for any of these. One that is a task already is left running."""
    futures = [asyncio.ensure_future(each) for each in waits]
    try:
        await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for future, given in zip(futures, waits, strict=True):
            if future is not given:
                future.cancel()
