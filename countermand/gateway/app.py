"""The HTTP server: its paths, who may pass, and how many may wait. Needs the `gateway` extra."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Iterable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from countermand.client.client import Client
from countermand.client.rpc import is_outage
from countermand.gateway import chat, cors, mcp
from countermand.gateway.a2a import routes, wire
from countermand.gateway.a2a.cards import Card
from countermand.gateway.a2a.context import RequestContext
from countermand.gateway.auth import Authenticator
from countermand.gateway.bodies import read_body
from countermand.gateway.callers import UNEXPECTED, Caller, HttpError, masked
from countermand.gateway.delegations import offered
from countermand.gateway.mcp import oauth
from countermand.model.errors import UsageError, clip
from countermand.model.messages import Options
from countermand.saga.delegation import Delegation

if TYPE_CHECKING:
    from countermand.gateway.mcp.http import Endpoint

BASE = "/a2a/agents/"
MCP = "/mcp"
_CARDS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
_READY_WITHIN = timedelta(seconds=5)
_NOT_HERE = "with no auth, Host and Origin must be this machine; set gateway.keys"
_DRAIN_SECONDS = 10
_BACKLOG = 2048


class Gateway:
    """Making one reads the secrets and builds the cards, and asks Temporal nothing."""

    def __init__(self, client: Client, delegations: Iterable[Delegation[Any, Any]]) -> None:
        self.settings = settings = client.config.gateway
        self.delegations = offered(delegations, settings)
        self._client = client
        self._authenticator = Authenticator(client.config)
        self._cards = {name: Card(each, settings) for name, each in self.delegations.items()}
        self._wire = wire.Wire(client)
        self._routes = routes.Routes(client, self.delegations)
        self._waiting: set[asyncio.Task[None]] = set()
        self._closing = False
        self._mcp = self._mcp_endpoint() if mcp.is_installed() else None
        self._has_chat = chat.is_installed()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Requests may be served only inside this."""
        async with self._mcp.running() if self._mcp else contextlib.nullcontext():
            yield

    def close(self) -> None:
        """End the streams and the blocking sends. This cancels no run."""
        self._closing = True
        for task in self._waiting:
            task.cancel()
        if self._mcp:
            self._mcp.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, begun, ended = Request(scope, receive), False, False
        name, slash, rest = scope["path"].removeprefix(BASE).partition("/")
        request.state.body, request.state.headers = b"", []

        async def noting(message: Message) -> None:
            nonlocal begun, ended
            if not begun:
                message["headers"] = [*message.get("headers", ()), *request.state.headers]
            begun, ended = True, begun and not message.get("more_body")
            await send(message)

        serving = asyncio.create_task(self._serve(request, name, slash + rest, noting))
        serving.add_done_callback(self._waiting.discard)
        try:
            await serving
            # As a rule it has replied. But the MCP SDK leaves a stream that it gives up unended.
            refusal = HttpError(500, UNEXPECTED)
        except ClientDisconnect:
            return
        except asyncio.CancelledError:
            # If it is the caller that has gone, this reaches nobody.
            refusal = HttpError(503, "the gateway is stopping and the task goes on; ask again")
        except Exception as error:
            refusal = masked(error)
        if not begun:
            if scope["path"] == MCP:
                response = self._resource(request).refusal(refusal, request.state.body)
            else:
                is_rpc = scope["path"].startswith(BASE) and wire.is_rpc(slash + rest)
                response = wire.failure(refusal, is_rpc)
            await response(scope, receive, noting)
        elif not ended:
            await send({"type": "http.response.body", "body": b""})

    async def _serve(self, request: Request, name: str, path: str, send: Send) -> None:
        if (whole := request.scope["path"]) == MCP:
            await self._serve_mcp(request, send)
            return
        if whole.startswith(chat.PREFIXES):
            await self._serve_chat(request, send)
            return
        if whole == "/healthz":
            response = wire.json_response({"status": "ok"})
        elif whole in oauth.PATHS:
            response = wire.json_response(self._resource(request).metadata())
        elif whole == "/readyz":
            response = await self._readiness()
        elif whole in routes.PATHS and request.method == "POST":
            response = await self._route(request, whole)
        elif not whole.startswith(BASE) or name not in self.delegations:
            known = clip(", ".join(sorted(self.delegations)) or "none")
            raise HttpError(404, f"there is no agent here; those below {BASE} are: {known}")
        elif path in _CARDS and request.method in ("GET", "HEAD"):
            self._check_sender(request)
            url = (self.settings.url or str(request.base_url).rstrip("/")) + BASE + quote(name)
            response = wire.card_response(request, self._cards[name], url)
        else:
            response = await self._operation(request, name, path)
        await response(request.scope, request.receive, send)

    def _mcp_endpoint(self) -> "Endpoint":
        from countermand.gateway.mcp.http import Endpoint
        from countermand.gateway.mcp.server import ToolServer

        server = ToolServer(self._client, self.delegations, self.settings.mcp_wait, Options())
        return Endpoint(server, self.settings.max_body_bytes)

    async def _serve_mcp(self, request: Request, send: Send) -> None:
        if self._mcp is None:
            raise HttpError(404, mcp.NEEDS_EXTRA)
        self._check_origin(request)
        caller, body = await self._admit(request)
        self._resource(request).check_scope(caller, body)
        await self._mcp.serve(caller, body, request.scope, request.receive, send)

    async def _serve_chat(self, request: Request, send: Send) -> None:
        if not self._has_chat:
            raise HttpError(404, chat.NEEDS_EXTRA)
        from countermand.gateway.chat.routes import Routes

        self._check_origin(request)
        request.state.headers = cors.allow(request)
        response: ASGIApp = cors.preflight(request)
        if request.method != "OPTIONS":
            caller, body = await self._admit(request)
            served = Routes(self._client, self.delegations, self.settings)
            hold = partial(self._hold, _serving_task())
            response = await served.reply(request, request.scope["path"], caller, body, hold)
        await response(request.scope, request.receive, send)

    def _resource(self, request: Request) -> oauth.ProtectedResource:
        return oauth.ProtectedResource(self.settings, str(request.base_url))

    async def _admit(self, request: Request) -> tuple[Caller, bytes]:
        """What every protocol begins with: who is asking, and the body."""
        self._check_sender(request)
        caller = await self._authenticator.identify(request.headers)
        request.state.body = await read_body(request, self.settings.max_body_bytes)
        return caller, request.state.body

    async def _operation(self, request: Request, name: str, path: str) -> Response:
        caller, body = await self._admit(request)
        task = _serving_task()
        hold, end = partial(self._hold, task), partial(_end_on_disconnect, request, task)
        exchange = RequestContext(self.delegations[name], caller, hold, end)
        return await self._wire.reply(request, path, body, exchange)

    async def _route(self, request: Request, path: str) -> Response:
        def wait() -> None:
            self._hold(_serving_task())
            _end_on_disconnect(request, _serving_task())

        caller, body = await self._admit(request)
        return wire.json_response(await self._routes.serve(caller, path, body, wait))

    def _hold(self, task: asyncio.Task[None]) -> None:
        if self._closing:
            raise HttpError(503, "the gateway is stopping; ask again")
        if len(self._waiting) >= (most := self.settings.max_streams):
            raise HttpError(
                429,
                f"{most} streams and blocking sends are open (gateway.max_streams); "
                "try again, or send without blocking",
            )
        self._waiting.add(task)

    async def _readiness(self) -> Response:
        temporal = self._client.temporal
        try:
            async with asyncio.timeout(_READY_WITHIN.total_seconds()):
                asking = DescribeNamespaceRequest(namespace=temporal.namespace)
                await temporal.workflow_service.describe_namespace(asking, timeout=_READY_WITHIN)
        except Exception as error:
            if isinstance(error, TimeoutError) or is_outage(error):
                raise HttpError(
                    503, "Temporal, or the namespace in it, cannot be reached"
                ) from None
            raise
        return wire.json_response({"status": "ready"})

    def _check_sender(self, request: Request) -> None:
        """With no auth, any web page in a browser on this machine could otherwise start runs."""
        if self.settings.has_auth:
            return
        self._check_origin(request)
        if not self._is_here("//" + request.headers.get("host", "")):
            raise HttpError(403, _NOT_HERE)

    def _check_origin(self, request: Request) -> None:
        """MCP wants this even with auth."""
        origin = request.headers.get("origin")
        listed = [each.lower() for each in self.settings.origins]
        if origin and origin.lower() not in listed and not self._is_here(origin):
            unlisted = "this Origin may not call the gateway; list it in gateway.origins"
            raise HttpError(403, unlisted if self.settings.has_auth else _NOT_HERE)

    def _is_here(self, address: str) -> bool:
        try:
            host = urlsplit(address).hostname or ""
        except ValueError:
            return False
        return _is_loopback(host) or host == urlsplit(self.settings.url or "").hostname


def _serving_task() -> asyncio.Task[None]:
    task = asyncio.current_task()
    assert task is not None
    return task


def _end_on_disconnect(request: Request, task: asyncio.Task[None]) -> None:
    gone = asyncio.ensure_future(request.receive())
    gone.add_done_callback(lambda _: task.cancel())
    task.add_done_callback(lambda _: gone.cancel())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _check_exposure(host: str, has_auth: bool) -> None:
    if not (has_auth or _is_loopback(host)):
        raise UsageError(
            f"with no auth the gateway listens only on loopback, not on {host!r}; "
            "add gateway.keys or gateway.jwt to the config"
        )


@contextlib.asynccontextmanager
async def serving(gateway: Gateway, host: str, port: int) -> AsyncIterator[str]:
    """Gives the URL. At the end streams are closed, and other requests get time to finish."""
    _check_exposure(host, gateway.settings.has_auth)
    # The SDK logs a traceback for every bad request, and whole bodies, secrets included.
    logging.getLogger("a2a").setLevel(logging.CRITICAL)
    for name in ("sse_starlette", "uvicorn"):
        logging.getLogger(name).setLevel(logging.WARNING)
    config = uvicorn.Config(
        gateway,
        interface="asgi3",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        backlog=_BACKLOG,
        # Longer than clients and proxies keep a connection, so that no send meets one closing.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    with _bind(host, port) as listener:
        async with gateway.running():
            await server.startup([listener])
            ticking = asyncio.create_task(server.main_loop())
            try:
                yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            finally:
                ticking.cancel()
                gateway.close()
                await server.shutdown()


def _bind(host: str, port: int) -> socket.socket:
    # asyncio turns Nagle's algorithm off only where the protocol is named.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        raise UsageError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from None
    return listener
