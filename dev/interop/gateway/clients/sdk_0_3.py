"""Drives the gateway with a2a-sdk 0.3. Arguments: URL, token, transport."""

import asyncio
import json
import sys

import httpx
from a2a import types
from a2a.client import ClientConfig, ClientFactory, create_text_message_object
from a2a.client.errors import A2AClientJSONRPCError

url, token, transport = sys.argv[1:]


def text_of(*artifacts):
    return "".join(part.root.text for artifact in artifacts for part in artifact.parts)


async def main():
    http = httpx.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=120)

    async def connect(streaming):
        config = ClientConfig(
            httpx_client=http, streaming=streaming, supported_transports=[transport]
        )
        return await ClientFactory.connect(url, client_config=config)

    plain, streaming = await connect(False), await connect(True)
    quick, slow = (create_text_message_object(content=text) for text in ("quick", "slow"))
    [done] = [task async for task, _ in plain.send_message(quick)]
    seen = {"sent": [done.status.state.value, text_of(done.artifacts[-1])], "streamed": ""}
    async for task, event in streaming.send_message(slow):
        if isinstance(event, types.TaskArtifactUpdateEvent):
            seen["streamed"] += text_of(event.artifact)
            if "receipt" not in seen:
                why = {"countermand": {"reason": {"code": "user-left"}}}
                receipt = await plain.cancel_task(types.TaskIdParams(id=task.id, metadata=why))
                seen["receipt"] = receipt.status.state.value
    seen["final"] = event.final and event.status.state.value
    task = await plain.get_task(types.TaskQueryParams(id=task.id))
    seen |= {"kept": text_of(*task.artifacts), "metadata": task.metadata}
    try:
        await plain.cancel_task(types.TaskIdParams(id=done.id))
    except A2AClientJSONRPCError as error:
        seen["too_late"] = error.error.code == -32002
    print(json.dumps(seen))


asyncio.run(main())
