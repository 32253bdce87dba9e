"""An MCP server over HTTP whose replies a test writes, and which keeps all that it is sent."""

import inspect
import json

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from tests.agents.mcp.servers import NEW, OLD
from tests.support.fleet import eventually

DONE = {"content": [{"type": "text", "text": "done"}]}
FRESH = {"resultType": "complete", "ttlMs": 0, "cacheScope": "public"}


def listed(name="work", **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


def error(code, status=400, **data):
    body = {"code": code, "message": "it will not", "data": data}
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": body}, status)


class Scripted:
    """A reply is a result, a Response, or a function of the params that gives one of those.

    An async generator makes a stream: it yields messages of its own, and last the result.
    """

    def __init__(self, era):
        self.heard, self.era = [], era
        self.tools = [listed()]
        self.replies = {"tools/list": lambda _: self.page(self.tools), "tools/call": DONE}
        offers = {"tools": {}}
        if era == NEW:
            self.replies["server/discover"] = FRESH | {
                "supportedVersions": [NEW],
                "capabilities": offers,
            }
        else:
            offers["tasks"] = {"cancel": {}, "requests": {"tools": {"call": {}}}}
            about = {"name": "scripted", "version": "1"}
            hello = {"protocolVersion": OLD, "capabilities": offers, "serverInfo": about}
            self.replies |= {"initialize": hello, "ping": {}}

    def page(self, tools, **more):
        return (FRESH if self.era == NEW else {}) | {"tools": tools, **more}

    def got(self, method):
        return [each for each in self.heard if each.get("method") == method]

    async def answer_to(self, id):
        await eventually(lambda: any(each["id"] == id for each in self.got(None)))
        return next(each for each in self.got(None) if each["id"] == id)

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        message = await request.json() if request.method == "POST" else {"method": request.method}
        self.heard.append(message | {"headers": request.headers})
        await (await self._reply(message))(scope, receive, send)

    async def _reply(self, message):
        method = message.get("method")
        if method is None or method.startswith("notifications/"):
            return Response(status_code=202)
        reply = self.replies.get(method, error(-32601, 400 if "id" in message else 405))
        if not isinstance(reply, dict | Response):
            reply = reply(message.get("params") or {})
        if inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, Response):
            return reply

        def whole(given):
            rest = given if "method" in given else {"id": message["id"], "result": given}
            return {"jsonrpc": "2.0", **rest}

        if isinstance(reply, dict):
            return JSONResponse(
                whole(reply), headers={"mcp-session-id": "s"} if self.era == OLD else {}
            )
        events = (f"data: {json.dumps(whole(each))}\n\n" async for each in reply)
        return StreamingResponse(events, media_type="text/event-stream")
