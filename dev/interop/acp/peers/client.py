"""A client on the official Python SDK: `client.py 1|2 AGENT...`.

It sends four prompts and prints their stop reasons and all the text that it was sent:

    finish     it allows the permission and fills in the form
    cancel     session/cancel, with the permission pending
    withdraw   $/cancel_request: in version 1 for the turn, in version 2 for a prompt that is held
    close      session/close, with the permission pending
"""

import asyncio
import json
import sys
from functools import partial

import acp
from acp.experimental import v2

VERSION = int(sys.argv[1])
schema = acp.schema if VERSION == 1 else v2.schema


class Client:
    def __init__(self):
        self.text = ""
        self.asked = asyncio.Queue()
        self.endings = asyncio.Queue()

    async def session_update(self, session_id, update, **_):
        if update.session_update == "agent_message_chunk":
            self.text += getattr(update.content, "text", "")
        elif update.session_update == "state_update" and update.state == "idle":
            self.endings.put_nowait(update.stop_reason)

    async def request_permission(self, options, **_):
        self.asked.put_nowait(outcome := asyncio.get_running_loop().create_future())
        return schema.RequestPermissionResponse.model_validate({"outcome": await outcome})

    async def create_elicitation(self, **_):
        return schema.AcceptElicitationResponse(action="accept", content={"answer": "Ada"})

    def observe(self, event):
        # Once its caller is cancelled, the SDK drops a response.
        if reason := (event.message.get("result") or {}).get("stopReason"):
            self.endings.put_nowait(reason)
        elif "error" in event.message and event.direction == "incoming":
            self.endings.put_nowait(event.message["error"]["code"])


async def main():
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*sys.argv[2:], stdin=pipe, stdout=pipe)
    client, info = Client(), schema.Implementation(name="python", version="1")
    # In version 1 the SDK counts elicitation as unstable.
    connect_1 = partial(acp.connect_to_agent, use_unstable_protocol=True)
    connect = connect_1 if VERSION == 1 else v2.connect_to_agent
    agent = connect(client, process.stdin, process.stdout, observers=[client.observe])
    able = schema.ClientCapabilities.model_validate({"elicitation": {"form": {}}})
    if VERSION == 1:
        await agent.initialize(protocol_version=1, client_capabilities=able, client_info=info)
    else:
        await agent.initialize(protocol_version=2, capabilities=able, info=info)
    session = (await agent.new_session(cwd="/", mcp_servers=[])).session_id
    cancel = agent.cancel if VERSION == 1 else agent.cancel_session

    def prompt(text):
        blocks = [schema.TextContentBlock(type="text", text=text)]
        return asyncio.create_task(agent.prompt(session_id=session, prompt=blocks))

    endings = []
    for act in ("finish", "cancel", "withdraw", "close"):
        turn = prompt(act)
        permission = await client.asked.get()
        if act == "finish":
            permission.set_result({"outcome": "selected", "optionId": "yes"})
        elif act == "close":
            await agent.close_session(session_id=session)
        elif act == "withdraw" and VERSION == 1:
            turn.cancel()
        else:
            if act == "withdraw":
                held = prompt("held")
                await agent.list_sessions()
                held.cancel()
                endings.append(await client.endings.get())
            await cancel(session_id=session)
            if not permission.done():
                permission.set_result({"outcome": "cancelled"})
        endings.append(await client.endings.get())
        await asyncio.wait([turn])
    process.stdin.close()
    await process.wait()
    print(json.dumps({"endings": endings, "text": client.text}))
    await agent.close()


asyncio.run(main())
