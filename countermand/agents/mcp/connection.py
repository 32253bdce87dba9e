"""One connection to a server, in either era. It carries one call, or those of one run."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from mcp import ClientSession, MCPError, types
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from pydantic import ValidationError

from countermand.agents.mcp.exchange import Exchange, current, during
from countermand.agents.mcp.http import Endpoint
from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.mcp.status import Status
from countermand.agents.mcp.stdio import ServerProcess
from countermand.agents.runtime.concurrency import cancel_all
from countermand.agents.runtime.json_values import Json, fields, storable
from countermand.model.errors import CountermandError, clip

TASKS = "io.modelcontextprotocol/tasks"
CANCELLED = -32800
_OLD, _NEW = "2025-11-25", "2026-07-28"
_MADE_UP = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.INVALID_REQUEST)
"""The SDK gives these codes to an HTTP reply that it cannot read."""
_TURNED_AWAY = (400, 401, 403, 404, 405, 413, 429)
_MOST_PAGES = 100
_EXIT_SECONDS = 2.0
"""How long a session's process gets to save its state and leave, once its input is closed."""
GONE = (
    "the run's session with the server is gone, and whatever state it held, so the call was not "
    "made; if the server keeps no state, say `stateless: true` in the config"
)


class NoAnswer(Exception):
    """The server may have taken the request, and may be working on it still."""


class ErrorReply(Exception):
    """The server's own word that it has ended the request, or never took it."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class _RawResult(Exception):
    pass


class _Dispatcher(JSONRPCDispatcher[Any]):
    """Gives a call its id, and gets its result past the SDK, which would refuse a task."""

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: Any = None, **more: Any
    ) -> Json:
        if method == "tools/call":
            opts = {**opts, "request_id": current().id, "cancel_on_abandon": False}
        result = await super().send_raw_request(method, params, opts, **more)
        if method.startswith(("tools/call", "tasks/")):
            raise _RawResult(result)
        return result


class _TaskRequest(types.Request[Json, str]):
    name_param = "taskId"


class Connection:
    _session: ClientSession
    _dispatcher: _Dispatcher

    def __init__(self, settings: MCPSettings) -> None:
        self.tools: dict[str, types.Tool] = {}
        self.callers: list[Status] = []
        """Those of the calls that it carries."""
        self.scrubber = settings.scrubber()
        self.process = ServerProcess(settings, self.scrubber) if settings.is_a_command else None
        self._transport = self.process or Endpoint(settings)
        self._settings = settings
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
                    self.tools = await self._all_tools()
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
    def is_alive(self) -> bool:
        return self._transport.is_alive and not self._closing.is_set()

    @property
    def version(self) -> str:
        return self._session.protocol_version or _OLD

    @property
    def is_stateless(self) -> bool:
        return self.version >= _NEW

    def may_run_as_task(self, tool: types.Tool) -> bool:
        offers = self._session.server_capabilities or types.ServerCapabilities()
        if self.is_stateless:
            return TASKS in (offers.extensions or {})
        support = tool.execution and tool.execution.task_support
        requests = offers.tasks and offers.tasks.requests
        takes_calls = bool(requests and requests.tools and requests.tools.call is not None)
        return takes_calls and support in ("optional", "required")

    async def request(
        self, method: str, params: Json, exchange: Exchange, on_progress: ProgressFnT | None = None
    ) -> Json:
        """The result, with no secret in it. Raises ErrorReply or NoAnswer."""
        kind = _TaskRequest if method.startswith("tasks/") else types.Request[Json, str]
        try:
            request = kind(method=method, params=params)
            with during(exchange):
                await self._session.send_request(
                    request, types.Result, progress_callback=on_progress
                )
        except _RawResult as raw:
            return self._message(raw.args[0])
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
        self._closing.set()
        if self._keeping:
            await asyncio.wait([self._keeping])

    def scrubbed(self, text: str) -> str:
        return clip(self.scrubber.diagnostic(text))

    def _message(self, value: object) -> Json:
        return fields(self.scrubber.value(storable(value), is_message=True))

    async def _all_tools(self) -> dict[str, types.Tool]:
        tools: dict[str, types.Tool] = {}
        cursor = None
        for _ in range(_MOST_PAGES):
            page = await self._session.list_tools(
                params=types.PaginatedRequestParams(cursor=cursor)
            )
            tools |= {tool.name: tool for tool in page.tools}
            if not (cursor := page.next_cursor):
                break
        return tools

    async def _open(self) -> None:
        entered = asyncio.Event()

        async def keep() -> None:
            """In a task of its own, because the SDK's task groups cancel the one they are in."""
            async with self._transport.streams() as streams:
                self._dispatcher = _Dispatcher(*streams)
                async with self._new_session() as self._session:
                    entered.set()
                    await self._closing.wait()

        self._keeping = asyncio.create_task(keep())
        self._keeping.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._keeping.add_done_callback(lambda _: entered.set())
        await entered.wait()
        if self._keeping.done():
            self._keeping.result()
        await self._negotiate()

    def _new_session(self) -> ClientSession:
        forms = types.ElicitationCapability(form=types.FormElicitationCapability())
        return ClientSession(
            dispatcher=self._dispatcher,
            client_info=types.Implementation(name="countermand", version=version("countermand")),
            elicitation_callback=self._elicit,
            elicitation_capabilities=forms,
            extensions={TASKS: {}},
        )

    async def _negotiate(self) -> None:
        session, wanted = self._session, self._settings.version
        if wanted is None:
            with suppress(MCPError, ValidationError, RuntimeError):
                await session.discover()
                return
            try:
                await session.initialize()
                return
            except MCPError as error:
                # A slow server may have taken the first request after all, and chosen its era.
                if error.code != types.UNSUPPORTED_PROTOCOL_VERSION:
                    raise
        if wanted == _OLD:
            await session.initialize()
        while session.protocol_version is None:
            try:
                await session.discover()
            except MCPError as error:  # The SDK's own time limit is shorter than `start_timeout`.
                if error.code != types.REQUEST_TIMEOUT:
                    raise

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
        return NoAnswer(self.scrubbed(fault or said))
