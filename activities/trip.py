"""A card hold, its capture and the tickets, through the bank at $BANK_URL."""

import os
from decimal import Decimal
from functools import cache
from typing import Any

import httpx
from pydantic import BaseModel, Field
from temporalio import activity

from countermand import NoEffect, step_key


class Order(BaseModel):
    email: str
    flight: str
    stay: str
    price: Decimal = Field(gt=0)


class Hold(BaseModel):
    key: str
    amount: Decimal


class Itinerary(BaseModel):
    email: str
    flight: str
    room: str


@cache
def _http() -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=20)


async def put(path: str, body: dict[str, Any] | None = None) -> httpx.Response:
    """Every path has a key in it, so the bank acts on it once however often it is sent."""
    bank = os.environ.get("BANK_URL", "http://127.0.0.1:9100")
    return await _http().put(f"{bank}/{path}", json=body)


@activity.defn
async def authorize_card(order: Order) -> Hold:
    reply = await put(f"holds/{step_key()}", {"amount": str(order.price)})
    reply.raise_for_status()
    return Hold(key=step_key(), amount=order.price)


@activity.defn
async def capture_card(hold: Hold) -> Hold:
    reply = await put(f"holds/{hold.key}/capture")
    if reply.status_code == httpx.codes.CONFLICT:
        raise NoEffect("the hold has lapsed, so nothing was captured")
    reply.raise_for_status()
    return hold


@activity.defn
async def email_tickets(itinerary: Itinerary) -> str:
    letter = {"to": itinerary.email, "text": f"{itinerary.flight}\n{itinerary.room}"}
    (await put(f"letters/{step_key()}", letter)).raise_for_status()
    return itinerary.email
