"""The rivals' A2A client. Like Countermand's, it is on aiohttp, with no cap on connections."""

import asyncio
import contextlib
import json
import os
import uuid
from collections.abc import AsyncIterator
from functools import cache
from typing import Any

import aiohttp


@cache
def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        headers={"A2A-Version": "1.0"},
        timeout=aiohttp.ClientTimeout(),
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        raise_for_status=True,
    )


def _post(method: str, **params: Any) -> Any:
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return _session().post(os.environ["AGENT_URL"], json=body)


async def stream() -> AsyncIterator[str]:
    """Send a message, give the task's id, and end when the task does."""
    message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": "work"}]}
    async with _post("SendStreamingMessage", message=message) as response:
        async for line in response.content:
            if line.startswith(b"data:") and (task := json.loads(line[5:])["result"].get("task")):
                yield task["id"]


async def cancel(task_id: str) -> None:
    async with _post("CancelTask", id=task_id) as response:
        await response.read()


async def send_all(count: int) -> list[str]:
    """Start tasks, and follow none of them."""

    async def send() -> str:
        async with contextlib.aclosing(stream()) as ids:
            return await anext(ids)

    return await asyncio.gather(*(send() for _ in range(count)))


async def cancel_all(task_ids: list[str]) -> None:
    await asyncio.gather(*map(cancel, task_ids))
