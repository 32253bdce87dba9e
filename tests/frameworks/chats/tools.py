"""What the chat of each framework can do. The book keeps the log."""

from temporalio import activity

from countermand import Undo, effect
from tests.support import steps

SYSTEM = "You work at the shop."


@activity.defn
async def take_back(undo: Undo[dict, str]) -> None:
    await steps.current.write(f"-{undo.input['order']}")


@effect(undo=take_back)
async def refund(order: str) -> str:
    """Refund an order."""
    await steps.current.write(f"+{order}")
    return f"refunded {order}"


@effect(read_only=True)
async def look_up(order: str) -> str:
    """Find an order."""
    return f"found {order}"


@effect(irreversible=True)
async def mail(text: str) -> str:
    """Send a letter."""
    await steps.current.write(f"+{text}")
    return f"mailed {text}"


@effect(undo=take_back, approve=True)
async def pay(order: str) -> str:
    """Pay for an order."""
    await steps.current.write(f"+{order}")
    return f"paid {order}"


TOOLS = [refund, look_up, mail, pay]
