"""One connection to a server, in either era. It carries one call, or those of one run."""

import asyncio
import logging
import math
from contextlib import suppress
from importlib.metadata import version
from time import monotonic
from typing import Any

from mcp import MCPError, types
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from countermand.agents.mcp import sdk
from countermand.agents.mcp.exchange import Exchange, current, during
from countermand.agents.mcp.http import Endpoint, never_left
from countermand.agents.mcp.negotiation import NEW, OLD, negotiate
from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.mcp.status import Status
from countermand.agents.mcp.stdio import ServerProcess
from countermand.agents.runtime.concurrency import cancel_all
from countermand.agents.runtime.json_values import Json, fields, storable
from countermand.model.errors import CountermandError, clip

TASKS = "io.modelcontextprotocol/tasks"
CANCELLED = -32800
_MADE_UP = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.INVALID_REQUEST)
"""The SDK gives these codes to an HTTP reply that it cannot read."""
_TURNED_AWAY = (400, 401, 403, 404, 405, 413, 429)
_EXIT_SECONDS = 2.0
"""How long a session's process gets to save its state and leave, once its input is closed."""
GONE = (
    "the run's session with the server is gone, and whatever state it held, so the call was not "
    "made; if the server keeps no state, say `stateless: true` in the config"
)

logger = logging.getLogger(__name__)


class NoAnswer(Exception):
    """The server may have taken the request, and may be working on it still."""


class NeverLeft(NoAnswer):
    """The request surely did not reach the server."""


class ErrorReply(Exception):
    """The server's own word that it has ended the request, or never took it."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Connection:
    _session: sdk.Client
    _dispatcher: sdk.Dispatcher

    def __init__(self, settings: MCPSettings, was_old: bool = False) -> None:
        self.tools: dict[str, types.Tool] = {}
        self.listeners: dict[str, ProgressFnT] = {}
        """By the id of each call. The SDK forgets a call once it has become a task."""
        self.callers: list[Status] = []
        """Those of the calls that it carries."""
        self.scrubber = settings.scrubber()
        self.process = ServerProcess(settings, self.scrubber) if settings.is_a_command else None
        self._transport = self.process or Endpoint(settings)
        self._settings = settings
        self._was_old = was_old
        self._fresh_until = math.inf
        self._closing = asyncio.Event()
        self._keeping: asyncio.Task[None] | None = None

    async def list_tools(self) -> None:
        """Connect if need be, and learn the tools. Raises NoAnswer."""
        exchange = Exchange()
        try:
            async with asyncio.timeout(self._settings.start_timeout):
                with during(exchange):
                    if self._keeping is None:
                        await self._open()
                    try:
                        self.tools = await self._all_tools()
                    except MCPError as error:
                        if error.code != types.INVALID_PARAMS:
                            raise
                        self.tools = await self._all_tools()  # A cursor has expired.
        except TimeoutError:
            limit = self._settings.start_timeout
            raise NoAnswer(f"the server listed no tools in start_timeout, {limit:g} s") from None
        except Exception as error:
            raise await self._no_answer(error, exchange) from None

    @property
    def has_session(self) -> bool:
        """A process may keep state in either era, whatever the newer one asks of it."""
        has_one = not isinstance(self._transport, Endpoint) or self._transport.has_session
        return has_one and not self._settings.stateless

    @property
    def has_stale_tools(self) -> bool:
        return monotonic() >= self._fresh_until

    @property
    def is_alive(self) -> bool:
        return self._transport.is_alive and not self._closing.is_set()

    @property
    def version(self) -> str:
        return self._session.protocol_version or OLD

    @property
    def is_stateless(self) -> bool:
        return self.version >= NEW

    def may_run_as_task(self, tool: types.Tool) -> bool:
        offers = self._session.server_capabilities or types.ServerCapabilities()
        if self.is_stateless:
            return TASKS in (offers.extensions or {})
        support = tool.execution and tool.execution.task_support
        requests = offers.tasks and offers.tasks.requests
        takes_calls = bool(requests and requests.tools and requests.tools.call is not None)
        return takes_calls and support in ("optional", "required")

    async def request(self, method: str, params: Json, exchange: Exchange) -> Json:
        """The result, with no secret in what may be shown. Raises ErrorReply or NoAnswer."""
        kind = sdk.TaskRequest if method.startswith("tasks/") else types.Request[Json, str]
        if exchange.id in self.listeners:
            params = params | {"_meta": {"progressToken": exchange.id}}
        try:
            with during(exchange):
                await self._session.send_request(kind(method=method, params=params), types.Result)
        except sdk.RawResult as raw:
            [result] = raw.args
            return self._message(result) | {"requestState": result.get("requestState")}
        except MCPError as error:
            if isinstance(error, SessionNotFoundError):
                raise ErrorReply(GONE, error.code) from None
            if not self._is_the_servers(error, exchange):
                raise await self._no_answer(error, exchange) from None
            said = exchange.fault if error.code == types.INTERNAL_ERROR else None
            raise ErrorReply(self.scrubbed(said or error.message), error.code) from None
        raise AssertionError(f"{method} is not a method whose result is kept raw")

    async def cancel_call(self, call: Exchange) -> None:
        """Over HTTP in the new era, the SDK closes the call's stream in place of sending this."""
        params = types.CancelledNotificationParams(request_id=call.id)
        with during(Exchange()):
            await self._session.send_notification(types.CancelledNotification(params=params))

    async def close(self) -> None:
        if self.process and self.tools and self.is_alive:
            self.process.ask_to_exit()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.process.exited(), _EXIT_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.process.end(), _EXIT_SECONDS)
        self._closing.set()
        if self._keeping:
            await asyncio.wait([self._keeping])

    def scrubbed(self, text: str) -> str:
        return clip(self.scrubber.diagnostic(text))

    def _message(self, value: object) -> Json:
        return fields(self.scrubber.value(storable(value), is_message=True))

    async def _all_tools(self) -> dict[str, types.Tool]:
        tools: dict[str, types.Tool] = {}
        cursor: str | None = None
        seen: set[str | None] = set()
        warned, self._fresh_until = set(self._dispatcher.bad_headers), math.inf
        while cursor not in seen:
            seen.add(cursor)
            try:
                params = types.PaginatedRequestParams(cursor=cursor)
                page = await self._session.list_tools(params=params)
            except MCPError as error:
                if cursor != "" or error.code != types.INVALID_PARAMS:
                    raise
                break  # It is a valid cursor, but some servers mean the end by it.
            tools |= {tool.name: tool for tool in page.tools}
            cursor = page.next_cursor
            if self.is_stateless:
                self._fresh_until = min(self._fresh_until, monotonic() + page.ttl_ms / 1000)
        for name in self._dispatcher.bad_headers.keys() - tools.keys() - warned:
            why = f"{name!r} has an invalid x-mcp-header: {self._dispatcher.bad_headers[name]}"
            logger.warning("a tool is left out: %s", self.scrubbed(why))
        return tools

    async def _open(self) -> None:
        entered = asyncio.Event()

        async def keep() -> None:
            """In a task of its own, because the SDK's task groups cancel the one they are in."""
            async with self._transport.streams() as streams:
                self._dispatcher = sdk.Dispatcher(*streams)
                async with self._new_session() as self._session:
                    entered.set()
                    pinging = asyncio.create_task(self._ping())
                    try:
                        await self._closing.wait()
                    finally:
                        pinging.cancel()

        self._keeping = asyncio.create_task(keep())
        self._keeping.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._keeping.add_done_callback(lambda _: entered.set())
        await entered.wait()
        if self._keeping.done():
            self._keeping.result()
        await negotiate(self._session, self._settings.version, self._was_old)

    def _new_session(self) -> sdk.Client:
        forms = types.ElicitationCapability(form=types.FormElicitationCapability())
        return sdk.Client(
            dispatcher=self._dispatcher,
            client_info=types.Implementation(name="countermand", version=version("countermand")),
            elicitation_callback=self._elicit,
            elicitation_capabilities=forms,
            message_handler=self._hear,
            extensions={TASKS: {}},
        )

    async def _ping(self) -> None:
        """A server may end a session that is not used, and the run's undos would have none."""
        while not self.process and (every := self._settings.ping_every) and self.is_alive:
            await asyncio.sleep(every)
            if isinstance(self._transport, Endpoint) and self._transport.has_session and self.tools:
                with suppress(Exception), during(Exchange()):
                    await asyncio.wait_for(self._session.send_ping(), self._settings.start_timeout)

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._fresh_until = 0
        elif isinstance(message, types.ProgressNotification):
            said = message.params
            if listener := self.listeners.get(str(said.progress_token)):
                await listener(said.progress, said.total, said.message)

    async def _elicit(self, context: object, params: Any) -> types.ElicitResult:
        """Over stdio it names no call. All are one run's, so any of them can put it to a person."""
        form = self._message(params.model_dump(mode="json", by_alias=True))
        named = current().caller
        callers = [named] if named else self.callers[::-1]
        for caller in sorted(callers, key=lambda each: each.is_asking):
            if caller.is_off.is_set():
                continue
            both = asyncio.create_task(caller.ask(form)), asyncio.create_task(caller.is_off.wait())
            try:
                await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
                if both[0].done():
                    return types.ElicitResult.model_validate(both[0].result())
            finally:
                await cancel_all(both)
        if any(caller.is_stopping for caller in callers):
            await asyncio.Future()  # Even `cancel` is an answer that the tool may go on with.
        return types.ElicitResult(action="cancel")

    def _is_the_servers(self, error: MCPError, exchange: Exchange) -> bool:
        if isinstance(error, ConnectionClosedError):
            return False
        if not isinstance(self._transport, Endpoint):
            return True
        status = exchange.status
        return status in _TURNED_AWAY or (status == 200 and error.code not in _MADE_UP)

    async def _no_answer(self, error: BaseException, exchange: Exchange) -> NoAnswer:
        if self.process and isinstance(error, ConnectionClosedError):
            with suppress(TimeoutError):  # Its exit status and its last words are on their way.
                await asyncio.wait_for(self.process.exited(), 0.5)
        is_worded = isinstance(error, MCPError | CountermandError)
        said = str(error) if is_worded else self.scrubber.describe(error)
        fault = self.process.fault if self.process else exchange.fault
        kind = NeverLeft if never_left(error, exchange) else NoAnswer
        return kind(self.scrubbed(fault or said))
