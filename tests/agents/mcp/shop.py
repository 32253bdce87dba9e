"""An old-era MCP server that keeps a page and a cart for each session, and a log.

It uses no SDK, so that it starts quickly and can misbehave. Like the SDKs, it never answers a call
that was cancelled.

    python shop.py LOG [PORT]
"""

import json
import os
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LOG = Path(sys.argv[1])
TOOLS = ["open", "page", "add", "remove", "slow", "job", "create", "delete", "echo", "report"]
REPORT = {
    "structuredContent": {"rows": ["row-17"]},
    "content": [
        {"type": "text", "text": "a summary"},
        {"type": "image", "data": "aW1hZ2U=", "mimeType": "image/png"},
        {
            "type": "resource_link",
            "uri": "file:///all.csv",
            "name": "all",
            "description": "every row",
        },
    ],
}


def note(what, name=""):
    with LOG.open("a") as log:
        log.write(json.dumps([what, name, os.getpid()]) + "\n")


def is_set(flag):
    return Path(f"{LOG}.{flag}").exists()


class Session:
    def __init__(self):
        self.page, self.cart, self.cancelled, self.task = None, [], set(), "working"
        self.id = uuid.uuid4().hex

    def reply(self, message):
        method, params = message.get("method"), message.get("params", {})
        if method == "notifications/cancelled":
            self.cancelled.add(params["requestId"])
        if (id := message.get("id")) is None:
            return None
        try:
            answer = {"result": self.result(id, method, params)}
        except Exception as error:
            code = params.get("arguments", {}).get("as_error")
            answer = {"error": {"code": code if code == -32602 else -32603, "message": repr(error)}}
        return None if id in self.cancelled else {"jsonrpc": "2.0", "id": id, **answer}

    def result(self, id, method, params):
        if method == "initialize":
            offers = {"tools": {}, "tasks": {"cancel": {}, "requests": {"tools": {"call": {}}}}}
            about = {"name": "shop", "version": "1"}
            return {"protocolVersion": "2025-11-25", "capabilities": offers, "serverInfo": about}
        if method == "tools/list":
            note("listed")
            tools = {name: {"name": name, "inputSchema": {"type": "object"}} for name in TOOLS}
            tools["need"] = {"name": "need", "inputSchema": {"type": "object", "required": ["x"]}}
            tools["job"]["execution"] = {"taskSupport": "required"}
            tools["page"]["annotations"] = {"readOnlyHint": True}
            tools["delete"]["annotations"] = {"destructiveHint": True}
            return {"tools": list(tools.values())}
        if method.startswith("tasks/"):
            note(method, time.monotonic())
            self.task = "cancelled" if method == "tasks/cancel" else self.task
            return self.as_task()
        if params["name"] == "job":
            note("start", "job")
            self.interval = params["arguments"].get("interval", 20)
            return {"task": self.as_task()}
        if params["name"] == "report":
            return REPORT | params["arguments"]
        try:
            text = getattr(self, f"do_{params['name']}")(id, params["arguments"])
        except FileExistsError:
            if params["arguments"].get("as_error"):
                raise
            return {"content": [{"type": "text", "text": "it already exists"}], "isError": True}
        return {"content": [{"type": "text", "text": str(text)}]}

    def as_task(self):
        return {"taskId": "t", "status": self.task, "pollInterval": self.interval}

    def do_open(self, id, given):
        self.page = given["page"]
        note("open", self.page)

    def do_page(self, id, given):
        return self.page

    def do_add(self, id, given):
        if "until" in given:
            note("start", self.page)
            while not is_set(given["until"]):
                time.sleep(0.01)
        self.cart.append(given["item"])
        self.note_cart()

    def do_remove(self, id, given):
        if is_set("down"):
            raise ConnectionError
        self.cart = [item for item in self.cart if item != given["item"]]
        self.note_cart()

    def note_cart(self):
        note("cart", [self.page, self.cart])
        note("cart in", self.id)

    def do_need(self, id, given):
        raise FileExistsError

    def do_slow(self, id, given):
        note("start", self.page)
        while id not in self.cancelled:
            time.sleep(0.01)
        note("stop", self.page)

    def do_create(self, id, given):
        note("create")
        Path(given["path"]).touch(exist_ok=False)

    def do_delete(self, id, given):
        note("delete")
        Path(given["path"]).unlink()

    def do_echo(self, id, given):
        note("given", given)
        return json.dumps({"given": given, "key": os.environ.get("SHOP_KEY"), "in": os.getcwd()})


class Handler(BaseHTTPRequestHandler):
    sessions = {}  # noqa: RUF012

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        id = self.headers["mcp-session-id"]
        if message.get("method") == "initialize":
            self.sessions[id := uuid.uuid4().hex] = Session()
        elif id is None or is_set("expired"):
            return self.send(404 if id else 400)
        if message.get("method", "").startswith("tasks/") and is_set("busy"):
            note("busy", message["method"])
            return self.send(429)
        reply = self.sessions[id].reply(message)
        return self.send(200 if reply else 202, reply, id)

    def do_DELETE(self):
        note("closed", self.sessions[self.headers["mcp-session-id"]].page)
        self.send(200)

    def send(self, status, reply=None, session=None):
        self.send_response(status)
        if reply:
            self.send_header("content-type", "application/json")
            self.send_header("mcp-session-id", session)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode() if reply else b"")

    def log_message(self, *_):
        pass


def answer(session, message):
    if reply := session.reply(message):
        os.write(1, json.dumps(reply).encode() + b"\n")


if sys.argv[2:]:
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
else:
    only = Session()
    for line in sys.stdin:
        threading.Thread(target=answer, args=(only, json.loads(line)), daemon=True).start()
