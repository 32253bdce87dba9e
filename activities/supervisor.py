"""A turn of the model at $OPENAI_BASE_URL, and two tools that hold money at the bank."""

import json
import os
from decimal import Decimal
from functools import cache
from typing import Any

import httpx
from httpx_sse import aconnect_sse
from pydantic import BaseModel, Field
from temporalio import activity

from activities.trip import put
from countermand import current_step

Json = dict[str, Any]


class Conversation(BaseModel):
    messages: list[Json]
    tools: list[Json]


class Reservation(BaseModel):
    what: str
    deposit: Decimal = Field(gt=0, le=1000)


@cache
def http_client() -> httpx.AsyncClient:
    """It follows no redirect, and a local model's key goes through no proxy."""
    local = dict.fromkeys(("all://127.0.0.1", "all://localhost", "all://[::1]"))
    return httpx.AsyncClient(timeout=httpx.Timeout(120, connect=10), mounts=local)


@activity.defn
async def model(conversation: Conversation) -> Json:
    """Stream one turn, and give the model's message."""
    step, text = current_step(), ""
    calls: dict[int, Json] = {}
    url = os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1").rstrip("/")
    headers = {"authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'none')}"}
    request = conversation.model_dump() | {
        "model": os.environ.get("OPENAI_MODEL", "gpt-4o-mini"),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    # The model counts tokens only at the end, which a turn that is cut off never reaches.
    step.spend(tokens=len(conversation.model_dump_json()) // 4, estimated=True)
    async with aconnect_sse(
        http_client(), "POST", f"{url}/chat/completions", json=request, headers=headers
    ) as stream:
        stream.response.raise_for_status()
        async for event in stream.aiter_sse():
            chunk = {} if event.data == "[DONE]" else json.loads(event.data)
            if failure := chunk.get("error"):
                raise RuntimeError(f"the model failed as it wrote: {failure}")
            for delta in (choice.get("delta", {}) for choice in chunk.get("choices") or ()):
                if words := delta.get("content"):
                    text += words
                    step.emit("reply", words)
                    step.spend(tokens=1, estimated=True)
                for piece in delta.get("tool_calls") or ():
                    _add_to_call(calls, piece)
            if usage := chunk.get("usage"):
                step.spend(tokens=usage["total_tokens"])
    message: Json = {"role": "assistant", "content": text}
    return message | {"tool_calls": list(calls.values())} if calls else message


def _add_to_call(calls: dict[int, Json], piece: Json) -> None:
    new = {"id": piece.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
    function = calls.setdefault(piece["index"], new)["function"]
    for field in function:
        function[field] += piece.get("function", {}).get(field) or ""


@activity.defn
async def reserve_car(car: Reservation) -> str:
    """Reserve a hire car, and hold its deposit on the traveller's card."""
    return await _hold(car)


@activity.defn
async def reserve_table(table: Reservation) -> str:
    """Reserve a table at a restaurant, and hold its deposit on the traveller's card."""
    return await _hold(table)


async def _hold(reservation: Reservation) -> str:
    reply = await put(f"holds/{current_step().key}", {"amount": str(reservation.deposit)})
    reply.raise_for_status()
    return f"Reserved {reservation.what}."
