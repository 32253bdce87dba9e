"""An editor that speaks raw JSON-RPC, so that tests see every message and its order."""

import asyncio
import json
from itertools import count

from tests.support.fleet import eventually

PERMISSION, FORM = "session/request_permission", "elicitation/create"


class Editor:
    def __init__(self, reader, writer, version):
        self.version = version
        self.writer = writer
        self.heard = []
        self.session = None
        self._ids = count(100)
        self.listening = asyncio.create_task(self._listen(reader))

    async def _listen(self, reader):
        while line := await reader.readline():
            self.heard.append(json.loads(line))

    async def until(self, condition):
        try:
            return await eventually(condition)
        except TimeoutError:
            raise AssertionError("\n".join(map(json.dumps, self.heard))) from None

    def send(self, **message):
        self.writer.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def request(self, method, **params):
        self.send(id=(id := next(self._ids)), method=method, params=params)
        return id

    def responses(self, id):
        return [each for each in self.heard if each.get("id") == id and "method" not in each]

    async def response(self, id):
        return (await self.until(lambda: self.responses(id)))[0]

    async def call(self, method, **params):
        return await self.response(self.request(method, **params))

    async def open(self, forms=True):
        info, able = (
            {"name": "editor", "version": "1"},
            {"elicitation": {"form": {}}} if forms else {},
        )
        hello = {"info": info, "capabilities": able}
        if self.version == 1:
            hello = {"clientInfo": info, "clientCapabilities": able}
        self.request("initialize", protocolVersion=self.version, **hello)
        opened = await self.call("session/new", cwd="/", mcpServers=[])
        self.session = opened["result"]["sessionId"]
        return self

    def prompt(self, text, **more):
        blocks = [{"type": "text", "text": text}]
        return self.request("session/prompt", sessionId=self.session, prompt=blocks, **more)

    def cancel(self, **more):
        self.send(method="session/cancel", params={"sessionId": self.session, **more})

    def withdraw(self, id):
        self.send(method="$/cancel_request", params={"requestId": id})

    def choose(self, request, option):
        self.send(id=request["id"], result={"outcome": {"outcome": "selected", "optionId": option}})

    async def caught_up(self):
        """Wait until the agent has dealt with all that was sent before."""
        await self.call("_nothing")

    def sent(self, method):
        return [message for message in self.heard if message.get("method") == method]

    async def asked(self, method, number=1):
        return (await self.until(lambda: self.sent(method)[number - 1 :]))[0]

    def updates(self, *kinds):
        updates = (message["params"]["update"] for message in self.sent("session/update"))
        return [update for update in updates if update["sessionUpdate"] in kinds]

    @property
    def text(self):
        return "".join(each["content"]["text"] for each in self.updates("agent_message_chunk"))

    @property
    def states(self):
        return [update["state"] for update in self.updates("state_update")]

    @property
    def tools(self):
        """Each tool call as it stands, by title."""
        calls = {}
        for update in self.updates("tool_call", "tool_call_update"):
            calls.setdefault(update["toolCallId"], {}).update(update)
        return {call["title"]: call for call in calls.values()}

    @property
    def endings(self):
        """The messages that carry a stop reason, as either version puts it."""
        bodies = (m.get("result") or m.get("params", {}).get("update", {}) for m in self.heard)
        return [body for body in bodies if "stopReason" in body]

    async def ending(self, number=1):
        return (await self.until(lambda: self.endings[number - 1 :]))[0]
