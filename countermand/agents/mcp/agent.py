"""An MCP server as an agent: its adapter, and the sessions that runs have with it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from countermand.adapters import Request
from countermand.agents.adapter import AdapterCalls
from countermand.agents.base import Emit, Reports
from countermand.agents.mcp.adapter import SAFE_TO_UNDO, MCPAdapter, SessionRequest
from countermand.agents.mcp.call import READ_ONLY, ToolCall
from countermand.agents.mcp.connection import GONE
from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.runtime.agent import RemoteAgent
from countermand.agents.runtime.concurrency import cancel_all
from countermand.agents.runtime.errors import AgentError
from countermand.model.calls import Call, Report

_JOIN_AGAIN = 0.5
_DEFERRED = (
    "no evidence: the cancel was sent; only the exit of the server's process would show a stop, "
    "and the run still needs that process's state"
)
_WHO_ASKS = "The MCP server {!r} asks this. To refuse, answer decline."
_UNCLEAR = (
    "the work may be in any of several sessions with the server, or in another run's, so the undo "
    "was not sent; give it to the call itself, or if the server keeps no state, say "
    "`stateless: true` in the config"
)
_HALF_WAY = (
    "it may have done part of its work; list the tool in unchanged_after_error, or in "
    "undo_after_error if its undo is safe even after a refusal"
)
_UNANSWERED = (
    "it did not end by itself, and may have done all, part or none of its work; list the tool in "
    "undo_after_error if its undo is safe in each case"
)


class _Calls(AdapterCalls):
    _adapter: MCPAdapter

    def request(self, call: Call) -> Request:
        session = call.session.id if call.session else None
        return SessionRequest(call.key, call.parts, call.run, session, call.has_undo)

    async def run(self, method: Callable[..., Awaitable[None]], *arguments: object) -> None:
        await self._call("start", method, *arguments, timed=False)

    async def cancel(self, call: Call) -> None:
        await self._call("cancel", self._adapter.cancel, call.task_id, call.keeps_session)


class MCPAgent(RemoteAgent):
    """Implements `Agent` and `KeepsSessions`."""

    _remote: _Calls

    def __init__(self, settings: MCPSettings) -> None:
        self._settings, self._mcp = settings, MCPAdapter(settings)
        super().__init__(_Calls(self._mcp, settings.for_adapter(), settings.scrubber()))

    @property
    def keeps_sessions_for(self) -> float | None:
        return self._settings.keep_session if self._mcp.has_sessions else None

    async def end_session(self, id: str) -> None:
        await self._remote.run(self._mcp.end_session, id)

    async def prepare(self) -> Report | None:
        try:
            if self._mcp.has_sessions is None:
                await self._remote.run(self._mcp.learn)
        except AgentError as error:
            return Report(state="unsent", detail=str(error))
        return None

    async def start(self, call: Call) -> Reports:
        if unsent := self._enter_session(call):
            yield unsent
            return
        async with contextlib.aclosing(self._with_facts(call, super().start(call))) as reports:
            async for report in reports:
                yield report

    def watch(self, call: Call) -> Reports:
        return self._with_facts(call, super().watch(call))

    def stop(self, call: Call) -> Reports:
        return self._with_facts(call, super().stop(call))

    async def _stop(self, call: Call, emit: Emit) -> None:
        stopping = asyncio.create_task(super()._stop(call, emit))
        deferring = self._remote.run(self._mcp.until_deferred, call.key, call.keeps_session)
        both = [stopping, asyncio.create_task(deferring)]
        try:
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            if stopping.done():
                return stopping.result()
            return emit(Report(obstacle=_DEFERRED, deferred=True))
        finally:
            await cancel_all(both)

    def _enter_session(self, call: Call) -> Report | None:
        """Open it if the call may. Gives an `unsent` report if the call cannot be made here."""
        if call.session is None or self._settings.stateless:
            return None
        if not self._mcp.has_sessions and call.session.holder is None:
            return None
        session, use = self._mcp.sessions.get(call.session.id), call.session_use
        if session is None and use == "open":
            self._mcp.open_session(call.session)
            return None
        if session is None and use == "join":
            return Report(state="unsent", retry_in=_JOIN_AGAIN, throttled=True)
        if session is not None and not session.is_lost:
            return None
        lost = call.session.model_copy(update={"lost": True})
        if session is not None and not session.has_state and use != "undo":
            return Report(state="unsent", session=lost, retry_in=0, throttled=True)
        return Report(state="unsent", session=lost, detail=_UNCLEAR if lost.is_unclear else GONE)

    def _judge_undo(self, call: Call, made: ToolCall | None, end: Report) -> None:
        """The undo has no key, so after a call that did nothing it would reverse other work."""
        id = end.task_id or call.task_id or ""
        undo_is_safe = made.undo_is_safe if made else id.startswith(SAFE_TO_UNDO)
        end.refused = not undo_is_safe or bool(made and not made.was_sent)
        is_unchanged = made.is_unchanged if made else id.startswith(READ_ONLY)
        if end.refused and call.has_undo and not is_unchanged:
            end.unclean = end.unclean or (_HALF_WAY if made and made.is_refused else _UNANSWERED)

    async def _with_facts(self, call: Call, reports: Reports) -> Reports:
        """Adds what an adapter's `Task` has no place for."""
        is_named = False
        async with contextlib.aclosing(reports):
            async for report in reports:
                made = self._mcp.made(call.key, report.task_id or call.task_id)
                if report.state in ("failed", "canceled"):
                    self._judge_undo(call, made, report)
                elif report.state == "input-required":
                    report.detail = f"{report.detail}\n{_WHO_ASKS.format(call.agent)}"
                if made and made.session:
                    if made.is_refused and made.session.is_lost:
                        report.session = made.session.record.model_copy(update={"lost": True})
                    elif not is_named:
                        use = {"is_only_read": made.is_read_only}
                        report.session, is_named = made.session.record.model_copy(update=use), True
                yield report
