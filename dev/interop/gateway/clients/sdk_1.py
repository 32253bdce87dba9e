"""Drives the gateway with a2a-sdk 1.x. Arguments: URL, token, transport."""

import asyncio
import json
import sys
import uuid

import httpx
from a2a import types
from a2a.client import ClientConfig, ClientFactory
from google.protobuf.json_format import MessageToDict

url, token, transport = sys.argv[1:]


def request(text):
    message = types.Message(
        message_id=uuid.uuid4().hex, role=types.Role.ROLE_USER, parts=[types.Part(text=text)]
    )
    return types.SendMessageRequest(message=message)


def text_of(*artifacts):
    return "".join(part.text for artifact in artifacts for part in artifact.parts)


def state(status):
    return types.TaskState.Name(status.state).removeprefix("TASK_STATE_").lower()


async def main():
    http = httpx.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=120)

    async def connect(streaming):
        config = ClientConfig(
            httpx_client=http, streaming=streaming, supported_protocol_bindings=[transport]
        )
        return await ClientFactory(config).create_from_url(url)

    plain, streaming = await connect(False), await connect(True)
    [done] = [reply.task async for reply in plain.send_message(request("quick"))]
    seen = {"sent": [state(done.status), text_of(done.artifacts[-1])], "streamed": ""}
    async for event in streaming.send_message(request("slow")):
        if event.HasField("artifact_update"):
            id = event.artifact_update.task_id
            seen["streamed"] += text_of(event.artifact_update.artifact)
            if "receipt" not in seen:
                why = {"countermand": {"reason": {"code": "user-left"}}}
                task = await plain.cancel_task(types.CancelTaskRequest(id=id, metadata=why))
                seen["receipt"] = state(task.status)
    seen["final"] = state(event.status_update.status)
    task = await plain.get_task(types.GetTaskRequest(id=id))
    seen |= {"kept": text_of(*task.artifacts), "metadata": MessageToDict(task.metadata)}
    try:
        await plain.cancel_task(types.CancelTaskRequest(id=done.id))
    except types.TaskNotCancelableError:
        seen["too_late"] = True
    print(json.dumps(seen))


asyncio.run(main())
