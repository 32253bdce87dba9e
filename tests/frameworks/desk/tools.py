"""What a refunds desk can do, in any framework. Each tool but `gated` asks above 50."""

from typing import Any

from temporalio import activity

from countermand import Effect, Undo, effect
from tests.support import steps

_SHOWN = ("order", "amount", "card")
ASKING = {"approve": lambda amount: amount > 50, "on_decline": "continue"}
SHOP = {
    "tools": [
        {
            "name": "echo",
            "inputSchema": {"type": "object", "properties": {"amount": {"type": "integer"}}},
        }
    ]
}


@activity.defn
async def take_back(undo: Undo[dict, Any]) -> None:
    steps.current.log.append("-" + " ".join(str(undo.input[e]) for e in _SHOWN if e in undo.input))


async def credit(order: str, amount: int) -> dict:
    """Pay money back. It declares nothing itself."""
    steps.current.log.append(f"+{order} {amount}")
    return {"paid": amount}


@effect(undo=take_back, **ASKING)
async def refund(order: str, amount: int) -> dict:
    """Pay money back."""
    return await credit(order, amount)


@effect(undo=take_back, **ASKING)
def refund_sync(order: str, amount: int) -> dict:
    """Pay money back."""
    steps.current.log.append(f"+{order} {amount}")
    return {"paid": amount}


@effect(undo=take_back, omit=["card"], **ASKING)
async def to_card(order: str, amount: int, card: str) -> dict:
    """Pay money back to a card."""
    steps.current.log.append(f"+{order} {amount} {card}")
    return {"paid": amount}


@effect(undo=take_back)
async def gated(order: str, amount: int) -> dict:
    """Pay money back. The framework asks."""
    return await credit(order, amount)


CREDIT = {"credit": Effect(undo=take_back, **ASKING)}
