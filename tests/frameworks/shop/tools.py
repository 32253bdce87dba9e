"""What a shop's agents can do, in any framework. The bank keeps the log."""

import asyncio
import os

import httpx
from pydantic import BaseModel
from temporalio import activity

from activities.trip import put
from countermand import Undo, effect, step_key

UNDONE = []


class Customer(BaseModel):
    name: str


@activity.defn
async def void(undo: Undo[dict, object]) -> None:
    await put(f"holds/{undo.step_key}/void")
    UNDONE.append(undo.input)


async def hold(amount: int) -> str:
    """Hold money. It declares nothing itself."""
    await put(f"holds/{step_key()}", {"amount": amount})
    return "held"


@effect(undo=void)
async def pay(amount: int) -> str:
    """Pay money out."""
    await hold(amount)
    if amount == 13:
        raise RuntimeError("unlucky")
    return "paid"


@effect(undo=void)
def pay_sync(amount: int) -> str:
    """Pay money out."""
    httpx.put(f"{os.environ['BANK_URL']}/holds/{step_key()}", json={"amount": amount}, verify=False)
    return "paid"


@effect(undo=void, approve=True)
async def pay_if_allowed(amount: int) -> str:
    """Pay money out."""
    return await hold(amount)


@effect(undo=void)
async def pay_slowly(amount: int) -> str:
    """Pay money out, and never return."""
    await hold(amount)
    await asyncio.Event().wait()


async def mail(text: str) -> str:
    """Send a letter. It declares nothing."""
    await put(f"letters/{step_key()}-{activity.info().attempt}", {"to": "ann", "text": text})
    if text == "jam":
        raise RuntimeError("the printer has jammed")
    return "sent"


async def search() -> str:
    """Look something up. Its first attempt fails."""
    if activity.info().attempt == 1:
        raise RuntimeError("busy")
    return "found"


PLAIN = [hold, pay, pay_sync, pay_if_allowed, mail, search]
