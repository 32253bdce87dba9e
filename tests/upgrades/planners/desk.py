"""The tools of the recorded chats. To change these modules is to strand those histories."""

from temporalio import activity

from countermand import Undo, effect

SHOP = {"tools": [{"name": "order", "inputSchema": {"type": "object"}}]}
_tried: set[str] = set()


@activity.defn
async def take_back(undo: Undo[dict, str]) -> None:
    pass


@effect(undo=take_back, omit=["card"])
async def charge(amount: int, card: str) -> str:
    """Charge a card. The first try for each fails."""
    if card not in _tried:
        _tried.add(card)
        raise ConnectionError("the bank is away")
    return f"{amount} charged"


@effect(undo=take_back, approve=True, on_decline="continue")
async def refund(amount: int) -> str:
    """Pay money back."""
    return f"{amount} refunded"


@effect(undo=take_back)
async def gated(amount: int) -> str:
    """Pay money back. The framework asks first."""
    return f"{amount} refunded"
