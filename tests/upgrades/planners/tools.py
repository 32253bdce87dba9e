"""The tools of the recorded model loops. To change these modules is to strand those histories."""

from temporalio import activity

from countermand import Saga, Undo, delegation
from countermand.frameworks import Effect


async def book(city: str) -> dict:
    """Book a hotel."""
    return {"booked": city}


async def search(city: str) -> str:
    """Look for hotels."""
    return f"two hotels in {city}"


async def mail(text: str) -> str:
    """Send a letter."""
    return "sent"


@activity.defn
async def unbook(undo: Undo[dict, dict]) -> None:
    pass


@activity.defn
async def hold(wish: dict) -> dict:
    return wish


@delegation
async def excursion(saga: Saga, city: str) -> dict:
    """Book an excursion."""
    return await saga.step(hold, {"city": city}, undo=unbook)


EFFECTS = {"book": Effect(undo=unbook), "mail": Effect(irreversible=True)}
"""`search` declares nothing."""
