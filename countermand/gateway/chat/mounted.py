"""The routes of a chat as an ASGI app, for a user's own Starlette or FastAPI app."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from temporalio.service import RetryConfig

from countermand.client.client import Client, connect
from countermand.gateway.bodies import read_body
from countermand.gateway.callers import Caller, HttpError, masked
from countermand.gateway.chat.routes import Routes
from countermand.model.errors import UsageError, clip, describe
from countermand.model.inputs.durations import Duration
from countermand.model.messages import WhenBusy
from countermand.saga.delegation import Delegation
from countermand.settings import config
from countermand.settings.gateway import GatewaySettings, principal
from countermand.worker.discovery import discover

Principal = Callable[[Request], str | Awaitable[str | None] | None]


class ChatApp:
    """`app.mount("/chat", ChatApp(support, principal=signed_in))` serves `/chat/ai-sdk/support`.

    `principal` gives the name of the user who sent a request. It refuses one by giving None, or by
    raising the app's own HTTPException. With no `client`, this connects as `connect()` does, at the
    first request. The other options replace those of the config's `gateway`.
    """

    def __init__(
        self,
        *delegations: Delegation[Any, Any],
        principal: Principal,
        client: Client | None = None,
        on_disconnect: Literal["cancel", "continue"] | None = None,
        reattach_within: Duration | None = None,
        when_busy: WhenBusy | None = None,
    ) -> None:
        if not delegations or not all(isinstance(each, Delegation) for each in delegations):
            raise UsageError("ChatApp takes one or more functions that have @delegation")
        if not callable(principal):
            raise UsageError("principal is a function that gives the name of a request's user")
        self._delegations = {each.name: each for each in delegations}
        self._principal, self._client = principal, client
        self._config = client.config if client else config.load(None)
        given = {
            "on_disconnect": on_disconnect,
            "reattach_within": reattach_within,
            "when_busy": when_busy,
        }
        changes = {name: value for name, value in given.items() if value is not None}
        try:
            self._settings = GatewaySettings.model_validate(vars(self._config.gateway) | changes)
        except ValidationError as error:
            raise UsageError(describe(error)) from None
        self._connecting = asyncio.Lock()
        self._waiting: set[Request] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        name = await self._name_of_user(request)
        try:
            try:
                response = await self._reply(request, name)
            except ClientDisconnect:
                return
            except Exception as error:
                response = _refusal(masked(error))
            await response(scope, receive, send)
        finally:
            self._waiting.discard(request)

    async def _name_of_user(self, request: Request) -> object:
        """As FastAPI calls a dependency: one that is not async may block."""
        if inspect.iscoroutinefunction(self._principal):
            return await self._principal(request)
        name = await run_in_threadpool(self._principal, request)
        return await name if inspect.isawaitable(name) else name

    async def _reply(self, request: Request, name: object) -> ASGIApp:
        if name is None or name is False or name == "":
            raise HttpError(401, "nobody is signed in")
        if not isinstance(name, str):
            raise TypeError(f"principal must give text or None, not {type(name).__name__}")
        caller = Caller(principal(name))
        body = await read_body(request, self._settings.max_body_bytes)
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if body and media_type != "application/json":
            # Any other site's form could send the other types, with this user's cookies.
            raise HttpError(415, "send the body with Content-Type: application/json")
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        routes = Routes(await self._connected(), self._delegations, self._settings)
        return await routes.reply(request, path, caller, body, lambda: self._hold(request))

    def _hold(self, request: Request) -> None:
        if len(self._waiting) >= (most := self._settings.max_streams):
            raise HttpError(429, f"{most} streams are open (gateway.max_streams); try again")
        self._waiting.add(request)

    async def _connected(self) -> Client:
        async with self._connecting:
            self._client = self._client or await connect(
                config=self._config,
                lazy=True,
                retry_config=RetryConfig(max_elapsed_time_millis=2000),
                plugins=discover(self._delegations.values()).client_plugins,
            )
        return self._client


def _refusal(error: HttpError) -> JSONResponse:
    document = {"error": {"code": error.status, "message": clip(str(error))}}
    return JSONResponse(document, error.status, error.headers)
