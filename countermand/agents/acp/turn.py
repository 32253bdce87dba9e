"""One task from the start of its agent to the death of its last process.

Whatever ends the turn, it leaves by the same ladder, and skips the rungs that it does not need:

    a wait for the last of its message                     only for an end that we did not ask for
    session/cancel, and every pending request answered     only for a stop
    $/cancel_request for a prompt that is still open, and session/close
    end of input                                           only if the agent said that it ended
    SIGTERM to the tree
    SIGKILL to the tree

Each wait has a limit of its own, and under a stop also a share of the time that is left.
"""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from countermand.agents.acp.auth import wants_auth
from countermand.agents.acp.mcp_servers import mcp_servers
from countermand.agents.acp.session import Session
from countermand.agents.acp.settings import ACPSettings
from countermand.agents.acp.wire import PendingRequest
from countermand.agents.processes.exit_records import ExitRecord
from countermand.agents.processes.pipes import LastWords
from countermand.agents.processes.tree import ProcessTree
from countermand.agents.runtime.concurrency import Deadline
from countermand.agents.runtime.json_values import Json, fields
from countermand.model.calls import Call, Report
from countermand.model.errors import UsageError, clip
from countermand.model.limits import MIB, SOURCE_BYTES
from countermand.model.values import Part, Reason, Spend

# The longest wait on each rung, in seconds.
_LATE_OUTPUT = 30.0
_CLOSE = 2.0
_EXIT = 0.5
_TERMINATE = 1.0
KILL = 10.0
_DRAIN = 1.0
_LAST_WORDS = 0.5
# How long an end that came before the prompt's insertion may stay unexplained.
_EARLY_IDLE = 2.0
# Agents give their cost just before their turn's end. Reported at once, it could have a budget
# cancel a turn that has finished, so it waits this long to go together with the end.
_SPEND_DELAY = 2.0

_SESSION = "acp-session:"
"""Begins a context that is a session's id. Any other text could name a stranger's session."""

_NEVER_PROMPTED = "the agent was stopped before the prompt was sent"
_START_ADVICE = "check that the command starts it in ACP mode, or raise start_timeout"
_LOGIN_ADVICE = "it may be waiting for a person, so log it in as the worker's user"

OUTLIVED = "its work goes on without its process, and it did not say how that ended"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stop:
    reason: Reason | None
    at: float
    allowed: float


class Turn:
    """News goes to `reports`. The last is `end`, which is a `fault` unless the tree is gone."""

    def __init__(
        self,
        call: Call,
        settings: ACPSettings,
        command: list[str],
        cwd: str,
        record: ExitRecord,
        credentials: dict[str, str],
    ) -> None:
        self.reports: asyncio.Queue[Report] = asyncio.Queue()
        self.end: Report | None = None
        self.ended = asyncio.Event()
        self.record = record
        self.context_id: str | None = None
        self._call = call
        self._settings = settings
        self._command = command
        self._cwd = cwd
        self._env = settings.environment() | credentials
        self._scrub = settings.scrubber()
        self._stop: _Stop | None = None
        self.cancel_sent = False
        self._forced = False
        self._said: Report | None = None
        self._garbled: str | None = None
        self._spend = Spend()
        self._connect()

    def _connect(self) -> None:
        self._stderr = LastWords(self._scrub)
        self._tree = ProcessTree(self._on_output, self._stderr.feed)
        self.session = Session(
            self._tree.write, self.reports.put_nowait, self._settings.permissions, self._scrub
        )

    def stop(
        self, reason: Reason | None, seconds: float, trace: Mapping[str, str] | None = None
    ) -> None:
        """Have it end within `seconds`. The cancel is written before this returns."""
        if self._stop is None:
            self._stop = _Stop(reason, time.monotonic(), seconds)
            if self.session.prompted and not self.session.ending and not self._forced:
                self.cancel_sent = True
                self.session.cancel(reason, trace or self._call.trace)
            self._tree.changes.notify()

    def answer(self, question: str | None, parts: list[Part]) -> None:
        self.session.questions.answer(question, parts)

    async def run(self, go: asyncio.Event) -> None:
        """Start the agent at once, and prompt it once `go` is set or never."""
        end = Report(fault="the worker let go of the agent, and its processes are being killed")
        try:
            end = await self._run(go)
        except Exception as error:
            end = Report(fault=f"the agent could not be followed: {self._scrub.describe(error)}")
        finally:
            self._tree.close()
            self.session.output.finish()
            end.usage = None if self._spend == Spend() else self._spend
            end.context_id, self.end = self.context_id, end
            self.reports.put_nowait(end)
            self.ended.set()

    async def _run(self, go: asyncio.Event) -> Report:
        try:
            await self._initialize()
            await self._open_session()
            await go.wait()
            if self._stop:
                raise UsageError(_NEVER_PROMPTED)
            if self.session.durable:
                self.record.mark_durable()
            self.session.prompt(self._call.parts, self._call.trace)
        except (UsageError, OSError) as error:
            trouble = str(error)
        else:
            trouble = await self._follow() or await self._take_late_output()
            await self._ask_to_stop()
        if not await self._end_tree():
            return Report(fault=self._why_not_gone())
        if self.session.prompted:
            return self._verdict(trouble)
        if self._stop:
            return Report(state="canceled", killed=True, detail=_NEVER_PROMPTED)
        return Report(state="failed", detail=self._explain(trouble))

    async def _initialize(self) -> None:
        hello = await self._greet(self._settings.version or 2)
        if hello.error is not None and self._settings.version is None:
            # An agent of version 1 may refuse a newer offer, and may be initialized only once.
            is_gone = await self._tree.end(after_sigkill=KILL, restart=True)
            if not is_gone or self.record.gone or not self.record.claimed:
                raise UsageError(f"it refused version 2 of the protocol: {hello.complaint}")
            self._tree.close()
            self._connect()
            hello = await self._greet(1)
        if hello.error is not None:
            raise UsageError(f"it refused to initialize: {hello.complaint}")
        self.session.agree(fields(hello.result))
        if self._settings.version not in (None, self.session.version):
            raise UsageError(
                f"it speaks version {self.session.version} of the protocol; "
                "change or remove `version` in its config"
            )

    async def _open_session(self) -> None:
        session, chosen = self.session, self._settings.auth_method
        servers = mcp_servers(self._settings, session.version, session.mcp_transports)
        if chosen and (refusal := await self._authenticate(chosen)):
            raise UsageError(f"{refusal}; {session.auth.advice}")
        opened = await self._open(servers)
        refusals = []
        for method in () if chosen else session.auth.unattended:
            if not wants_auth(opened.error):
                break
            if refusal := await self._authenticate(method):
                refusals.append(refusal)
            else:
                opened = await self._open(servers)
        if opened.error is not None:
            advice = [session.auth.advice] if wants_auth(opened.error) else []
            refused = f"it refused to open a session: {opened.complaint}"
            raise UsageError("; ".join([refused, *advice, *refusals]))
        if not session.id:
            raise UsageError("its reply to session/new has no sessionId")
        self.context_id = _SESSION + session.id
        is_another = self._earlier not in (None, session.id)
        note = "its earlier session cannot be loaded, so it has a new one" if is_another else None
        self.reports.put_nowait(Report(context_id=self.context_id, progress=note))

    @property
    def _earlier(self) -> str | None:
        """The session that the call's context names."""
        context = self._call.context_id
        return context.removeprefix(_SESSION) if context.startswith(_SESSION) else None

    async def _open(self, servers: list[Json]) -> PendingRequest:
        session = self.session
        reopening = self._earlier and session.reopen(self._earlier, self._cwd, servers)
        if (
            reopening
            and (await self._reply(reopening, "the reopening of its session")).error is None
        ):
            await self._outlast_history()
            return reopening
        return await self._reply(session.open(self._cwd, servers), "session/new")

    async def _outlast_history(self) -> None:
        """Some agents replay a session after their reply, where it would pass for new output."""
        seen, give_up_at = -1, time.monotonic() + self._settings.start_timeout
        while seen != self.session.updates and not self._stop:
            if time.monotonic() > give_up_at:
                raise UsageError("it was still replaying its session after start_timeout")
            seen = self.session.updates
            await self._until(lambda: bool(self._stop), self._settings.late_output)

    async def _authenticate(self, method: str) -> str | None:
        """Gives the agent's refusal, if it refuses."""
        reply = await self._reply(self.session.authenticate(method), "authenticate")
        refusal = f"it could not authenticate with {method}: {reply.complaint}"
        return None if reply.error is None else refusal

    async def _greet(self, offer: int) -> PendingRequest:
        await self._tree.start(self._command, self._env, self._cwd, self.record.folder)
        return await self._reply(self.session.initialize(offer), "initialize")

    async def _reply(self, exchange: PendingRequest, method: str) -> PendingRequest:
        limit = self._settings.start_timeout
        trouble = await self._attend(lambda: exchange.done, limit)
        if self._stop:
            raise UsageError(_NEVER_PROMPTED)
        if not exchange.done:
            advice = _LOGIN_ADVICE if method == "authenticate" else _START_ADVICE
            silent = [f"it did not answer {method} in {limit:g} s", advice, self.session.wire.stray]
            raise UsageError(trouble or "; ".join(filter(None, silent)))
        return exchange

    async def _follow(self) -> str:
        """Wait for the turn's end, a stop, or trouble, and give the trouble."""
        session = self.session

        def doubtful() -> bool:
            return session.inserted and session.early_idle is not None

        while not (trouble := await self._attend(lambda: bool(session.ending) or doubtful())):
            if session.ending or self._stop:
                break
            # The agent has not echoed the prompt. If it never does, that end was the prompt's.
            if not await self._until(lambda: not doubtful() or bool(self._stop), _EARLY_IDLE):
                session.take_early_idle()
        return trouble

    async def _take_late_output(self) -> str:
        """Some agents send the last of their message after the turn's end. Gives any trouble."""
        if self.cancel_sent or not self.session.ending:
            return ""
        output, give_up_at = self.session.output, time.monotonic() + _LATE_OUTPUT
        said = output.said

        def has_news() -> bool:
            return output.said != said or self._tree.mute

        while await self._until(has_news, self._settings.late_output, 0.5) and not self._tree.mute:
            if time.monotonic() > give_up_at:
                return f"it was still sending its message {_LATE_OUTPUT:g} s after its turn's end"
            said = output.said
        return ""

    async def _attend(self, done: Callable[[], bool], limit: float = math.inf) -> str:
        """Wait for `done`, a stop or the limit, or else give the trouble that came first."""
        tree = self._tree
        await self._until(lambda: done() or bool(self._stop or self._trouble()), limit)
        if not done() and self._trouble() and (tree.mute or tree.exit is not None):
            # Its exit and its last words travel by different pipes.
            await self._until(lambda: tree.mute and tree.exit is not None, _LAST_WORDS, 0.2)
        return "" if done() else self._trouble()

    def _trouble(self) -> str:
        tree, wire = self._tree, self.session.wire
        if tree.error:
            return f"it could not be started: {tree.error}"
        if self._garbled or wire.broken:
            return self._garbled or wire.broken or ""
        if tree.exit is not None:
            return "; ".join(filter(None, [_exited(tree.exit), wire.stray]))
        return "it closed its output" if tree.mute or tree.unguarded else ""

    async def _ask_to_stop(self) -> None:
        session, tree = self.session, self._tree

        def deaf() -> bool:
            return tree.mute or tree.unguarded or tree.exit is not None

        if self.cancel_sent:
            limit = self._settings.cancel_timeout
            await self._until(lambda: bool(session.ending) or deaf(), limit, 0.5)
        if deaf():
            return
        if not session.ending:
            session.withdraw_prompt()
        closing = session.close()

        def closed() -> bool:
            said = session.ending or not self.cancel_sent
            return bool(said) and (closing is None or closing.done)

        await self._until(lambda: closed() or deaf(), _CLOSE, 0.65)

    async def _end_tree(self) -> bool:
        """Whether the tree is known to be gone."""
        tree = self._tree
        if not tree.started:
            self.record.mark_gone()
            return True
        if tree.exit is None:
            # A signalled agent may report a normal finish, so its word counts only up to here.
            self._forced, self._said = True, self.session.ending
            if self._said:
                tree.close_input()
                await tree.until(lambda: tree.exit is not None, _EXIT, self._share(0.7))
        self.session.questions.close()
        await tree.end(_TERMINATE, self._share(0.75), after_sigkill=KILL)
        await self._until(lambda: tree.drained, _DRAIN, 1)
        return tree.gone

    def _verdict(self, trouble: str) -> Report:
        said = self._said if self._forced else self.session.ending
        if said and said.state == "completed":
            # A reply with a piece missing is no success.
            trouble = trouble or self._garbled or self.session.wire.broken or ""
        unclean = said.unclean if said else OUTLIVED if self.session.durable else None
        if trouble:
            return Report(state="failed", detail=self._explain(trouble), unclean=unclean)
        why = "did not confirm the cancel" if self._forced else "exited without confirming"
        killed = Report(state="canceled", killed=True, detail=f"the agent {why}", unclean=unclean)
        return said or killed

    def _why_not_gone(self) -> str:
        if self._tree.unguarded:
            return "the process that kept track of the agent's was killed, so some may be left"
        return "some of the agent's processes could not be killed"

    def _explain(self, trouble: str) -> str:
        stderr = self._stderr.line(500)
        last_words = f"; its stderr ends: {stderr}" if stderr and not self._stop else ""
        return clip(f"agent {self._call.agent}: {clip(trouble, 1200)}{last_words}")

    def _on_output(self, data: bytes) -> None:
        if self._garbled:
            return
        wire, about = self.session.wire, {"run": self._call.run, "agent": self._call.agent}
        logged = len(wire.noise)
        try:
            wire.feed(data)
        except Exception as error:
            _log.exception("unreadable ACP message", extra={"fields": about})
            self._garbled = f"it sent a message that cannot be read: {self._scrub.describe(error)}"
        for noise in wire.noise[logged:]:
            _log.info("skipped output that is not JSON-RPC: %r", noise, extra={"fields": about})
        if self.session.output.transcript.weight > SOURCE_BYTES:
            self._garbled = f"its output is over the limit of {SOURCE_BYTES // MIB} MiB"
        if self.session.output.spend != self._spend:
            self._spend = self.session.output.spend
            asyncio.get_running_loop().call_later(_SPEND_DELAY, self._report_spend, self._spend)
        self._tree.changes.notify()

    def _report_spend(self, spend: Spend) -> None:
        if not (self.session.ending or self.end):
            self.reports.put_nowait(Report(usage=spend))

    async def _until(
        self, done: Callable[[], bool], limit: float, share: float | None = None
    ) -> bool:
        """Wait for `done`, at most `limit` seconds and until `share` of a stop's time has gone."""
        return await self._tree.changes.until(done, limit, self._share(share) if share else None)

    def _share(self, share: float) -> Deadline:
        return lambda: self._stop.at + share * self._stop.allowed if self._stop else math.inf


def _exited(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
