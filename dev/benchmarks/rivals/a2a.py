"""The rivals' A2A client: httpx, with no cap on connections, and a pool for cancels."""

import json
import os
import uuid
from collections.abc import AsyncIterator
from functools import cache
from typing import Any

import httpx


@cache
def _client(purpose: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        base_url=os.environ["AGENT_URL"],
        headers={"A2A-Version": "1.0"},
        timeout=None,
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
    )


def _request(method: str, **params: Any) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


async def stream() -> AsyncIterator[str]:
    """Send a message, give the task's id, and end when the task does."""
    message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": "work"}]}
    body = _request("SendStreamingMessage", message=message)
    async with _client("streams").stream("POST", "/", json=body) as response:
        async for line in response.aiter_lines():
            if line.startswith("data:") and (task := json.loads(line[5:])["result"].get("task")):
                yield task["id"]


async def cancel(task_id: str) -> None:
    reply = await _client("cancels").post("/", json=_request("CancelTask", id=task_id))
    reply.raise_for_status()
