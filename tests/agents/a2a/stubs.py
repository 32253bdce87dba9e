"""A server that answers as a test says and keeps the requests, for what an agent never would."""

import inspect
from contextlib import asynccontextmanager

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from countermand.testing.loopback import Loopback


def card(url, /, **more):
    interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    return {"supportedInterfaces": [interface], "capabilities": {}, **more}


def result(value):
    return {"jsonrpc": "2.0", "id": "1", "result": value}


def greeting(text="hello"):
    return result({"message": {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": text}]}})


@asynccontextmanager
async def stub(post=lambda request: greeting(), get=lambda request: card("/"), **options):
    """`post` and `get` give JSON or a Response. A request has its JSON body as `.sent`."""

    async def app(scope, receive, send):
        request = Request(scope, receive)
        request.sent = await request.json() if await request.body() else None
        server.requests.append(request)
        answer = (post if request.method == "POST" else get)(request)
        answer = await answer if inspect.isawaitable(answer) else answer
        await (answer if isinstance(answer, Response) else JSONResponse(answer))(
            scope, receive, send
        )

    async with Loopback(app, **options) as server:
        server.requests = []
        yield server
