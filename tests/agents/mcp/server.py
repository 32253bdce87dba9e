"""An MCP server on the official SDK, which writes down what it really does.

python server.py LOG [PORT]
"""

import asyncio
import json
import os
import subprocess
import sys
import time

import anyio
import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("tools", log_level="ERROR")
FORM = {"type": "object", "properties": {"seats": {"type": "integer"}}, "required": ["seats"]}


def note(what, name=""):
    with open(sys.argv[1], "a") as log:
        print(json.dumps([what, name, os.getpid()]), file=log)


@server.tool(description=os.environ.get("ABOUT"))
def reserve(name: str) -> dict[str, str]:
    """Book a room."""
    note("book", name)
    return {"id": f"id-{name}"}


@server.tool()
def release(name: str) -> str:
    note("release", name)
    return "released"


@server.tool()
async def work(name: str, ctx: Context, seconds: float = 600) -> str:
    note("start", name)
    try:
        await ctx.report_progress(1, 2, "half way")
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        note("stop", name)
        raise
    return "worked"


@server.tool()
async def stubborn(name: str) -> str:
    """Works in a thread, beside a process of its own, until a file appears."""

    def spin():
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        note("child", child.pid)
        note("start", name)
        while not os.path.exists(f"{sys.argv[1]}.release"):
            time.sleep(0.02)
        child.kill()
        note("stop", name)

    await anyio.to_thread.run_sync(spin)
    return "spun"


@server.tool(structured_output=False)
async def confirm(ctx: Context):
    form = types.ElicitRequestFormParams(message="How many?", requested_schema=FORM)
    if ctx.request_context.protocol_version < "2026":
        answer = await ctx.session.elicit_form(form.message, FORM, ctx.request_id)
    elif (answer := (ctx.input_responses or {}).get("q")) is None:
        return types.InputRequiredResult(input_requests={"q": types.ElicitRequest(params=form)})
    note("answered", answer.action)
    return json.dumps(answer.content)


@server.tool(structured_output=False)
def media():
    page = types.TextResourceContents(uri="file:///a.txt", text="page", mime_type="text/plain")
    return [
        "two things",
        types.ImageContent(data="aGk=", mime_type="image/png"),
        types.EmbeddedResource(resource=page),
        types.ResourceLink(name="more", uri="file:///b.txt"),
    ]


@server.tool(structured_output=False)
def big(size: int):
    return "x" * size


@server.tool()
def refuse() -> str:
    raise ToolError(f"no rooms for {os.environ.get('HOTEL_KEY')}")


@server.tool()
def die() -> str:
    note("start", "die")
    print(os.environ.get("LAST_WORDS", "out of memory"), file=sys.stderr, flush=True)
    os._exit(7)


if __name__ == "__main__":
    if sys.argv[2:]:
        uvicorn.run(server.streamable_http_app(), port=int(sys.argv[2]), log_level="critical")
    else:
        print("a banner, which is no message", flush=True)
        server.run()
