"""A trip: money is held, two agents book, a person approves, and only then is it taken."""

from datetime import timedelta

from activities.trip import Itinerary, Order, authorize_card, capture_card, email_tickets
from compensations.trip import release_room, release_seat, void_card
from countermand import Saga, delegation


@delegation(deadline=timedelta(hours=24))
async def trip(saga: Saga, order: Order) -> Itinerary:
    """Book a flight and a hotel, once a person has approved them."""
    hold = await saga.step(authorize_card, order, undo=void_card)
    flight, room = await saga.gather(
        saga.delegate("airline", order.flight, name="flight", undo=release_seat),
        saga.delegate("hotel", order.stay, name="room", undo=release_room),
    )
    await saga.approve("Book this trip?", timeout=timedelta(hours=4))
    await saga.commit()
    itinerary = Itinerary(email=order.email, flight=flight.text, room=room.text)
    await saga.step(capture_card, hold, irreversible=True)
    await saga.step(email_tickets, itinerary, irreversible=True)
    return itinerary
