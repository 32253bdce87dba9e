"""The ASGI application: its paths, who may pass, and how many may wait."""

import asyncio
import contextlib
import hashlib
import ipaddress
import logging
from collections.abc import AsyncIterator, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from countermand.client.client import Client
from countermand.client.rpc import is_outage
from countermand.gateway import mcp
from countermand.gateway.a2a import bodies, bulk, errors, wire
from countermand.gateway.a2a.auth import Authenticator
from countermand.gateway.a2a.cards import EXTENSION, Card
from countermand.gateway.a2a.context import HttpError, RequestContext
from countermand.gateway.callers import offered
from countermand.gateway.mcp import oauth
from countermand.model.errors import UsageError, clip
from countermand.model.messages import Options
from countermand.saga.delegation import Delegation

if TYPE_CHECKING:
    from countermand.gateway.mcp.http import Endpoint

logger = logging.getLogger(__name__)

BASE = "/a2a/agents/"
MCP = "/mcp"
_CARDS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
_READY_WITHIN = timedelta(seconds=5)


class Gateway:
    """Making one reads the secrets and builds the cards, and asks Temporal nothing."""

    def __init__(self, client: Client, delegations: Iterable[Delegation[Any, Any]]) -> None:
        self.settings = settings = client.config.gateway
        self.delegations = offered(delegations, settings)
        self._client = client
        self._authenticator = Authenticator(client.config)
        self._cards = {name: Card(each, settings) for name, each in self.delegations.items()}
        self._wire = wire.Wire(client)
        self._waiting: set[asyncio.Task[None]] = set()
        self._closing = False
        self._mcp = self._mcp_endpoint() if mcp.is_installed() else None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Requests may be served only inside this."""
        async with self._mcp.running() if self._mcp else contextlib.nullcontext():
            yield

    def close(self) -> None:
        """End the streams and the blocking sends. Their runs go on."""
        self._closing = True
        for task in self._waiting:
            task.cancel()
        if self._mcp:
            self._mcp.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, begun, ended = Request(scope, receive), False, False
        name, slash, rest = scope["path"].removeprefix(BASE).partition("/")
        rpc = scope["path"] == MCP or (scope["path"].startswith(BASE) and wire.is_rpc(slash + rest))

        async def noting(message: Message) -> None:
            nonlocal begun, ended
            begun, ended = True, begun and not message.get("more_body")
            await send(message)

        serving = asyncio.create_task(self._serve(request, name, slash + rest, noting))
        serving.add_done_callback(self._waiting.discard)
        try:
            await serving
            # As a rule it has replied. But the MCP SDK leaves a stream that it gives up unended.
            refusal = HttpError(500, errors.UNEXPECTED)
        except ClientDisconnect:
            return
        except HttpError as error:
            refusal = error
        except asyncio.CancelledError:
            # If it is the caller that has gone, this reaches nobody.
            refusal = HttpError(503, "the gateway is stopping and the task goes on; ask again")
        except Exception:
            logger.exception("a request failed")
            refusal = HttpError(500, errors.UNEXPECTED)
        if not begun:
            response = wire.failure(refusal, rpc)
            if scope["path"] == MCP:
                response.headers.update(self._resource(request).challenge(refusal.status))
            await response(scope, receive, send)
        elif not ended:
            await send({"type": "http.response.body", "body": b""})

    async def _serve(self, request: Request, name: str, path: str, send: Send) -> None:
        if request.scope["path"] == MCP:
            await self._serve_mcp(request, send)
            return
        if request.scope["path"] == "/healthz":
            response = wire.json_response({"status": "ok"})
        elif request.scope["path"] in oauth.PATHS:
            response = wire.json_response(self._resource(request).metadata())
        elif request.scope["path"] == "/readyz":
            response = await self._readiness()
        elif request.scope["path"] in (bulk.CANCEL, bulk.UNBLOCK) and request.method == "POST":
            self._check_sender(request)
            response = await self._bulk(request)
        elif not request.scope["path"].startswith(BASE) or name not in self.delegations:
            known = clip(", ".join(sorted(self.delegations)) or "none")
            raise HttpError(404, f"there is no agent here; those below {BASE} are: {known}")
        elif path in _CARDS and request.method in ("GET", "HEAD"):
            self._check_sender(request)
            response = self._card(request, name)
        else:
            self._check_sender(request)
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
        self._check_sender(request)
        caller = await self._authenticator.identify(request.headers)
        body = await bodies.read(request, self.settings.max_body_bytes)
        self._resource(request).check_scope(caller, body)
        await self._mcp.serve(caller, body, request.scope, request.receive, send)

    def _resource(self, request: Request) -> oauth.ProtectedResource:
        return oauth.ProtectedResource(self.settings, str(request.base_url))

    async def _bulk(self, request: Request) -> Response:
        caller = await self._authenticator.identify(request.headers)
        body = await bodies.read(request, self.settings.max_body_bytes)
        path = request.scope["path"]
        return wire.json_response(
            await bulk.serve(self._client, self.delegations, caller, path, body)
        )

    async def _operation(self, request: Request, name: str, path: str) -> Response:
        caller = await self._authenticator.identify(request.headers)
        body = await bodies.read(request, self.settings.max_body_bytes)
        task = asyncio.current_task()
        assert task is not None

        def hold() -> None:
            if self._closing:
                raise HttpError(503, "the gateway is stopping; ask again")
            if len(self._waiting) >= (most := self.settings.max_streams):
                raise HttpError(
                    429,
                    f"{most} streams and blocking sends are open (gateway.max_streams); "
                    "try again, or send without blocking",
                )
            self._waiting.add(task)

        def end_on_disconnect() -> None:
            gone = asyncio.ensure_future(request.receive())
            gone.add_done_callback(lambda _: task.cancel())
            task.add_done_callback(lambda _: gone.cancel())

        exchange = RequestContext(self.delegations[name], caller, hold, end_on_disconnect)
        response = await self._wire.reply(request, path, body, exchange)
        for header in ("a2a-extensions", "x-a2a-extensions"):
            if EXTENSION in request.headers.get(header, ""):
                response.headers[header] = EXTENSION
        return response

    def _card(self, request: Request, name: str) -> Response:
        url = (self.settings.url or str(request.base_url).rstrip("/")) + BASE + quote(name)
        card = self._cards[name].at(url, strict=wire.version(request).startswith("1"))
        response = wire.json_response(card)
        tag = f'"{hashlib.sha256(response.body).hexdigest()[:32]}"'
        if request.headers.get("if-none-match") == tag:
            response = Response(status_code=304)
        response.headers.update({"ETag": tag, "Cache-Control": "max-age=60", "Vary": "A2A-Version"})
        return response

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
        public = urlsplit(self.settings.url or "").hostname
        for address in ("//" + request.headers.get("host", ""), request.headers.get("origin")):
            try:
                host = urlsplit(address).hostname or "" if address else "localhost"
            except ValueError:
                host = ""
            if host != public and not is_loopback(host):
                raise HttpError(
                    403, "with no auth, Host and Origin must be this machine; set gateway.keys"
                )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_exposure(host: str, has_auth: bool) -> None:
    if not (has_auth or is_loopback(host)):
        raise UsageError(
            f"with no auth the gateway listens only on loopback, not on {host!r}; "
            "add gateway.keys or gateway.jwt to the config"
        )
