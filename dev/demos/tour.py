"""The delegation of the `resume` demo."""

from activities.trip import Order, authorize_card
from compensations.trip import release_room, void_card
from countermand import Saga, delegation

CITIES = ("porto", "coimbra", "lisbon", "evora", "faro")


@delegation(keep_on=["budget-exceeded"])
async def tour(saga: Saga, order: Order) -> str:
    """Hold the card, and have an agent that charges for its work book a room in each city."""
    await saga.step(authorize_card, order, undo=void_card)
    for city in CITIES:
        await saga.delegate("hotel", f"{order.stay} in {city}", name=city, undo=release_room)
    return f"{len(CITIES)} rooms booked"
