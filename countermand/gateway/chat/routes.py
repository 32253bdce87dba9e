"""The routes of a chat, the same in the gateway and in a user's app."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from countermand.client import rpc
from countermand.client.client import Client
from countermand.gateway.callers import Caller, HttpError
from countermand.gateway.chat import requests
from countermand.gateway.chat.ag_ui import AgUi
from countermand.gateway.chat.ai_sdk import AiSdk
from countermand.gateway.chat.conversations import Conversation, is_asking
from countermand.gateway.chat.requests import Stop
from countermand.gateway.chat.streams import OnDrop, Stream
from countermand.gateway.chat.writers import Turn, Writer, as_json
from countermand.model.errors import UnknownRun, UsageError, clip
from countermand.model.inputs.durations import seconds
from countermand.model.messages import CancelRequest
from countermand.saga.delegation import Delegation
from countermand.settings.gateway import GatewaySettings

_WRITERS: dict[str, Callable[[], Writer]] = {"ag-ui": AgUi, "ai-sdk": AiSdk}
_PATH = re.compile(r"/(ag-ui|ai-sdk)/([^/]+)(?:/(.+)/(stream|stop|outcome))?/?", re.DOTALL)
_METHODS = {None: "POST", "stream": "GET", "stop": "POST", "outcome": "GET"}
_LONGEST_WAIT = 60.0
_NOT_KEPT = {"cache-control": "no-store"}


@dataclass(frozen=True)
class Routes:
    client: Client
    delegations: Mapping[str, Delegation[Any, Any]]
    settings: GatewaySettings

    async def reply(
        self, request: Request, path: str, caller: Caller, body: bytes, hold: Callable[[], object]
    ) -> ASGIApp:
        """`hold` is called before a request waits for long, and raises if too many do."""
        if (found := _PATH.fullmatch(path)) is None or found[2] not in self.delegations:
            known = clip(", ".join(sorted(self.delegations)) or "none")
            raise HttpError(404, f"there is no chat here; those below ag-ui/ and ai-sdk/: {known}")
        protocol, name, conversation, verb = found.groups()
        if request.method != _METHODS[verb]:
            raise HttpError(405, f"this takes a {_METHODS[verb]}")
        caller.need("agents:run" if request.method == "POST" else "agents:read")
        exchange = _Exchange(self, protocol, self.delegations[name], caller, hold)
        try:
            with rpc.translated(self.client.temporal):
                if verb is None:
                    return await exchange.send(body)
                about = exchange.conversation(
                    requests.check_conversation("the conversation", conversation)
                )
                if verb == "stop":
                    return _json(await about.stop(requests.parse(Stop, body or b"{}")))
                if verb == "stream":
                    return await exchange.attach(about, request.query_params)
                return await exchange.outcome(about, request.query_params)
        except UnknownRun:
            raise HttpError(404, "the run is no longer there") from None
        except UsageError as error:
            raise HttpError(400, str(error)) from None


@dataclass(frozen=True)
class _Exchange:
    routes: Routes
    protocol: str
    delegation: Delegation[Any, Any]
    caller: Caller
    hold: Callable[[], object]

    def conversation(self, name: str) -> Conversation:
        return Conversation(self.routes.client, self.protocol, self.delegation, self.caller, name)

    async def send(self, body: bytes) -> Stream:
        writer = _WRITERS[self.protocol]()
        request = writer.read(body)
        self.hold()
        conversation = self.conversation(request.conversation)
        return self._stream(
            await conversation.send(request, self.routes.settings.when_busy), writer
        )

    async def attach(self, conversation: Conversation, query: Mapping[str, str]) -> ASGIApp:
        id = query.get("run")
        runs = await conversation.in_turn() if id is None else [await conversation.need(id)]
        if not runs:
            return Response(status_code=204, headers=_NOT_KEPT)
        run, *waiting = runs
        self.hold()
        turn, writer = await conversation.turn_of(run), _WRITERS[self.protocol]()
        if run.close_time is not None:
            return Stream(self.routes.client, turn, writer, None)
        stream = self._stream(turn, writer, conversation if await is_asking(run) else None)
        await stream.take_back_drops([each.id for each in waiting])
        return stream

    def _stream(self, turn: Turn, writer: Writer, asking_in: Conversation | None = None) -> Stream:
        settings, on_drop = self.routes.settings, None
        if settings.on_disconnect == "cancel" and self.caller.has("agents:run"):
            note, by = "its stream was dropped", self.caller.by()
            on_drop = OnDrop(
                CancelRequest(by=by, note=note, door=self.protocol),
                self.caller.principal,
                settings.reattach_within,
                partial(asking_in.is_asking, turn.run) if asking_in else None,
            )
        return Stream(self.routes.client, turn, writer, on_drop)

    async def outcome(self, conversation: Conversation, query: Mapping[str, str]) -> Response:
        try:
            wait = min(seconds(query.get("wait", 0)), _LONGEST_WAIT)
        except ValueError as error:
            raise UsageError(f"wait: {clip(str(error), 200)}") from None
        id = query.get("run")
        run = await (conversation.newest() if id is None else conversation.need(id))
        if run is None:
            return Response(status_code=204, headers=_NOT_KEPT)
        if wait:
            self.hold()
        return _json(await conversation.outcome(run, wait))


def _json(document: object) -> Response:
    return Response(as_json(document), 200, _NOT_KEPT, "application/json")
