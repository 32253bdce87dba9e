"""An agent on the official Python SDK: `agent.py 1|2`.

It asks permission, says the answer, and finishes. Prompted to `hang`, it waits for a cancel.
"""

import asyncio
import sys

import acp
from acp import schema
from acp.experimental import v2

OPTIONS = [
    {"optionId": "go", "name": "Go", "kind": "allow_once"},
    {"optionId": "halt", "name": "Halt", "kind": "reject_once"},
]


class Common:
    def on_connect(self, client):
        self.client = client
        self.cancelled = asyncio.Event()

    async def work(self, prompt):
        await self.say("thinking ")
        outcome = (await self.ask()).outcome
        await self.say(getattr(outcome, "option_id", "cancelled"))
        if prompt[0].text == "hang":
            await self.cancelled.wait()
        return "cancelled" if self.cancelled.is_set() else "end_turn"

    async def cancel(self, session_id, countermand, **_):
        await self.say(f" ({countermand['reason']['code']})")
        self.cancelled.set()


class One(Common):
    async def initialize(self, protocol_version, **_):
        return schema.InitializeResponse(protocol_version=acp.PROTOCOL_VERSION)

    async def new_session(self, cwd, **_):
        return schema.NewSessionResponse(session_id="s")

    async def prompt(self, session_id, prompt, **_):
        return schema.PromptResponse(stop_reason=await self.work(prompt))

    async def say(self, text):
        content = schema.TextContentBlock(text=text)
        await self.client.session_update("s", schema.AgentMessageChunk(content=content))

    async def ask(self):
        call = schema.ToolCallUpdate(tool_call_id="t", title="Edit")
        return await self.client.request_permission("s", call, OPTIONS)


class Two(Common):
    cancel_session = Common.cancel

    async def initialize(self, protocol_version, **_):
        info = {"name": "python", "version": "1"}
        return {"protocolVersion": 2, "info": info, "capabilities": {"session": {}}}

    async def new_session(self, cwd, **_):
        return {"sessionId": "s"}

    async def close_session(self, session_id, **_):
        return {}

    async def prompt(self, session_id, prompt, **_):
        await self.update(v2.schema.UserMessageUpdate(message_id="m", content=prompt))
        self.turn = asyncio.create_task(self.run(prompt))
        return {"messageId": "m"}

    async def run(self, prompt):
        await self.update(v2.schema.RunningSessionStateUpdate())
        await self.update(v2.schema.IdleSessionStateUpdate(stop_reason=await self.work(prompt)))

    async def update(self, update):
        await self.client.session_update("s", update)

    async def say(self, text):
        content = v2.schema.TextContentBlock(text=text)
        await self.update(v2.schema.AgentMessageChunk(message_id="a", content=content))

    async def ask(self):
        return await self.client.request_permission("s", "Edit", OPTIONS)


asyncio.run(acp.run_agent(One()) if sys.argv[1] == "1" else v2.run_agent(Two()))
