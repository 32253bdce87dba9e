"""Serves a script of turns, and logs what it really sent."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import groupby
from typing import Any, Self

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from countermand.testing.a2a.log import Entry, Kind, Log
from countermand.testing.loopback import Loopback
from countermand.testing.model.dialects import ChatCompletions, Dialect, Json, Responses
from countermand.testing.model.refusals import fault_in
from countermand.testing.model.turn import Turn

_DIALECTS: dict[str, Callable[[Turn, int, str], Dialect]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": Responses,
}


class ScriptedModel:
    """`async with ScriptedModel(turns) as model:` serves at `model.url`, the base URL for an SDK.

    It finds its place in the script from the conversation, so a repeated request gets the same
    turn, and the last turn repeats. Its log has `send` with the request, `chunk` with each word,
    and `completed` or `disconnected`. Each entry's message is `turn N`, counted from 1.

    As providers do, it refuses a call with no result, a result with no call and an empty message.
    Its log then has `failed`.

    For a chat, set `choose` to a function that gives the turn for a request's messages.
    """

    def __init__(self, turns: Sequence[Turn] = (), *, port: int = 0) -> None:
        self.turns = list(turns) or [Turn("Done.")]
        self.turns_of: dict[str, Sequence[Turn]] = {}
        """Other scripts, by the name of the model that a request asks for."""
        self.choose: Callable[[list[Json]], Turn] | None = None
        """In place of a script: gives the turn for the messages of a request."""
        self.journal = Log()
        self.working = 0
        """How many answers it is writing."""
        self._released = asyncio.Event()
        self._server = Loopback(self._serve, port=port)

    @property
    def url(self) -> str:
        return f"{self._server.url}/v1"

    async def __aenter__(self) -> Self:
        await self._server.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.__aexit__()

    def entries(self, kind: Kind, containing: str = "") -> list[Entry]:
        return self.journal.select(kind, containing)

    async def wait_for(
        self, kind: Kind, count: int = 1, *, containing: str = "", timeout: float = 60
    ) -> list[Entry]:
        return await self.journal.wait(kind, count, containing, timeout)

    def release(self) -> None:
        """Let the turns that hold go on, from now on."""
        self._released.set()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (dialect := _DIALECTS.get(scope["path"])) is None:
            error = {"error": {"message": f"this model serves only {', '.join(_DIALECTS)}"}}
            return await JSONResponse(error, 404)(scope, receive, send)
        body = await Request(scope, receive).json()
        number = _answers_in(messages := body.get("messages") or body.get("input")) + 1
        turns = self.turns_of.get(body.get("model"), self.turns)
        turn, name = turns[min(number, len(turns)) - 1], f"turn {number}"
        self.journal.add("send", message=name, detail=body)
        if fault := fault_in(body):
            self.journal.add("failed", message=name, detail=fault)
            turn = Turn(fault, status=400)
        elif self.choose is not None:
            turn = self.choose(messages)
        if turn.status != 200:
            error = {"error": {"message": turn.text, "type": turn.text, "code": turn.text}}
            soon = {"retry-after-ms": "10"}
            return await JSONResponse(error, turn.status, soon)(scope, receive, send)
        wire = dialect(turn, number, body.get("model", "scripted"))
        write = _stream if body.get("stream") else _reply
        answering = asyncio.ensure_future(write(wire, self._words(turn, name), send))
        hung_up = asyncio.ensure_future(receive())
        self.working += 1
        try:
            await asyncio.wait([answering, hung_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.working -= 1
            self.journal.add("disconnected" if answering.cancel() else "completed", message=name)
            hung_up.cancel()

    async def _words(self, turn: Turn, name: str) -> AsyncIterator[str]:
        for word in turn.words:
            await asyncio.sleep(turn.pace)
            self.journal.add("chunk", message=name, detail=word)
            yield word
        if turn.hold:
            await self._released.wait()


def _answers_in(items: Any) -> int:
    def is_the_models(item: Json) -> bool:
        return item.get("role") == "assistant" or item.get("type", "").endswith("_call")

    return sum(ours for ours, _ in groupby(items, is_the_models)) if isinstance(items, list) else 0


async def _reply(wire: Dialect, words: AsyncIterator[str], send: Send) -> None:
    async for _ in words:
        pass
    await _begin(send, b"application/json")
    await send({"type": "http.response.body", "body": json.dumps(wire.whole()).encode()})


async def _stream(wire: Dialect, words: AsyncIterator[str], send: Send) -> None:
    async def write(events: list[Json], more: bool = True) -> None:
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        text += "data: [DONE]\n\n" if not more and isinstance(wire, ChatCompletions) else ""
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    await _begin(send, b"text/event-stream")
    await write(wire.opening())
    async for word in words:
        await write([wire.word(word)])
    await write(wire.closing(), more=False)


async def _begin(send: Send, media_type: bytes) -> None:
    headers = [(b"content-type", media_type)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
