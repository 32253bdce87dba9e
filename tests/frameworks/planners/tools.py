"""What the planner of each framework can do. The bank and the agent keep the logs."""

from pydantic import BaseModel
from temporalio import activity

from activities.trip import put
from countermand import Saga, Undo, current_saga, delegation, step_key
from countermand.frameworks import Effect


class Booking(BaseModel):
    amount: int


async def book(amount: int) -> dict:
    """Hold money."""
    (await put(f"holds/{step_key()}", {"amount": amount})).raise_for_status()
    if amount == 13:
        raise RuntimeError("unlucky")
    return {"held": amount}


async def mail(text: str) -> str:
    """Send a letter."""
    await put(f"letters/{step_key()}", {"to": "traveller", "text": text})
    return "sent"


async def whoami() -> str:
    """Say whose run this is."""
    saga = current_saga()
    return f"{saga.principal} of {saga.labels['tenant']}"


@activity.defn
async def refund(undo: Undo[Booking, dict]) -> None:
    await put(f"holds/{undo.step_key}/void")
    await put(f"letters/{step_key()}", {"to": "refunds", "text": f"{undo.input} {undo.result}"})


@activity.defn
async def hold(booking: Booking) -> dict:
    return await book(booking.amount)


@delegation
async def excursion(saga: Saga, booking: Booking) -> dict:
    """Book an excursion."""
    return await saga.step(hold, booking, undo=refund)


EFFECTS = {
    "book": Effect(undo=refund),
    "mail": Effect(irreversible=True, approve=True),
    "whoami": Effect(in_workflow=True),
}


_A_NAME = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
HOTEL = {"tools": [{"name": name, "inputSchema": _A_NAME} for name in ("reserve", "release")]}

_A_WORD = {"type": "object", "properties": {"word": {"type": "string", "pattern": r"^\p{L}+$"}}}
SHOP = {
    "tools": [
        {"name": name, "inputSchema": _A_WORD}
        for name in ("report", "echo", "create", "delete", "open", "add")
    ],
    "read_only": ["report"],
}
SHOP_EFFECTS = {"undos": {"create": "delete"}, "read_only": ["echo"], "irreversible": ["add"]}
