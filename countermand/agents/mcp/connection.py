"""One session with a server, in either era. It carries one tool call at a time.

So whatever the server asks belongs to that call, and ending its process harms no other.
"""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from mcp import ClientSession, MCPError, types
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from pydantic import ValidationError

from countermand.agents.json_values import Json, fields, storable
from countermand.agents.mcp.http import Endpoint
from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.mcp.stdio import ServerProcess
from countermand.model.errors import CountermandError, clip

TASKS = "io.modelcontextprotocol/tasks"
CANCELLED = -32800
_OLD, _NEW = "2025-11-25", "2026-07-28"
_MADE_UP = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.INVALID_REQUEST)
"""The SDK gives these codes to an HTTP reply that it cannot read."""
_TURNED_AWAY = (400, 401, 403, 404, 405, 413, 429)
_MOST_PAGES = 100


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
    """Keeps a call's id, and gets its result past the SDK, which would refuse a task."""

    call_id = ""

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: Any = None, **more: Any
    ) -> Json:
        if method == "tools/call":
            self.call_id = uuid.uuid4().hex
            opts = {**opts, "request_id": self.call_id, "cancel_on_abandon": False}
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
        self.on_form: Callable[[Json], Awaitable[Json]] | None = None
        self.scrubber = settings.scrubber()
        is_local = isinstance(settings.mcp, list)
        self.process = ServerProcess(settings, self.scrubber) if is_local else None
        self._transport = self.process or Endpoint(settings)
        self._settings = settings
        self._closing = asyncio.Event()
        self._keeping: asyncio.Task[None] | None = None
        # The SDK logs what a server sent, and the id of each session.
        for name in ("mcp.client", "mcp.shared", "client", "httpx2"):
            logging.getLogger(name).setLevel(logging.CRITICAL)

    async def list_tools(self) -> None:
        """Connect if need be, and learn the tools. Raises NoAnswer."""
        try:
            async with asyncio.timeout(self._settings.start_timeout):
                if self._keeping is None:
                    await self._open()
                self.tools, cursor = {}, None
                for _ in range(_MOST_PAGES):
                    params = types.PaginatedRequestParams(cursor=cursor)
                    page = await self._session.list_tools(params=params)
                    self.tools |= {tool.name: tool for tool in page.tools}
                    if not (cursor := page.next_cursor):
                        return
        except TimeoutError:
            limit = self._settings.start_timeout
            raise NoAnswer(f"the server listed no tools in start_timeout, {limit:g} s") from None
        except Exception as error:
            raise await self._no_answer(error) from None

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
        return offers.tasks is not None and support in ("optional", "required")

    async def request(
        self, method: str, params: Json, on_progress: ProgressFnT | None = None
    ) -> Json:
        """The result, with no secret in it. Raises ErrorReply or NoAnswer."""
        kind = _TaskRequest if method.startswith("tasks/") else types.Request[Json, str]
        try:
            request = kind(method=method, params=params)
            await self._session.send_request(request, types.Result, progress_callback=on_progress)
        except _RawResult as raw:
            return self._message(raw.args[0])
        except MCPError as error:
            if not self._is_the_servers(error):
                raise await self._no_answer(error) from None
            said = self._transport.fault if error.code == types.INTERNAL_ERROR else None
            raise ErrorReply(self.scrubbed(said or error.message), error.code) from None
        raise AssertionError(f"{method} is not a method whose result is kept raw")

    async def cancel_call(self) -> None:
        """Over HTTP in the new era, the SDK closes the call's stream in place of sending this."""
        params = types.CancelledNotificationParams(request_id=self._dispatcher.call_id)
        await self._session.send_notification(types.CancelledNotification(params=params))

    async def close(self) -> None:
        self._closing.set()
        if self._keeping:
            await asyncio.wait([self._keeping])

    def scrubbed(self, text: str) -> str:
        return clip(self.scrubber.diagnostic(text))

    def _message(self, value: object) -> Json:
        return fields(self.scrubber.value(storable(value), is_message=True))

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
        await (session.initialize() if wanted == _OLD else session.discover())

    async def _elicit(self, context: object, params: Any) -> types.ElicitResult:
        if self.on_form is None:
            return types.ElicitResult(action="cancel")
        form = self._message(params.model_dump(mode="json", by_alias=True))
        return types.ElicitResult.model_validate(await self.on_form(form))

    def _is_the_servers(self, error: MCPError) -> bool:
        if isinstance(error, ConnectionClosedError):
            return False
        if not isinstance(self._transport, Endpoint):
            return True
        status = self._transport.status
        return status in _TURNED_AWAY or (status == 200 and error.code not in _MADE_UP)

    async def _no_answer(self, error: BaseException) -> NoAnswer:
        if self.process and isinstance(error, ConnectionClosedError):
            with suppress(TimeoutError):  # Its exit status and its last words are on their way.
                await asyncio.wait_for(self.process.exited(), 0.5)
        is_worded = isinstance(error, MCPError | CountermandError)
        said = str(error) if is_worded else self.scrubber.describe(error)
        return NoAnswer(self.scrubbed(self._transport.fault or said))
