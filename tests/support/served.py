"""Delegations for workers in processes of their own. The bank and the agent keep the logs."""

from decimal import Decimal

import httpx

from activities.trip import Order, authorize_card
from compensations.trip import release_seat, void_card
from countermand import Saga, delegation

# A client at the top of a delegation's module must not upset the sandbox.
HTTP = httpx.AsyncClient()
ORDER = Order(email="a@example.com", flight="out", stay="inn", price=Decimal(25))


@delegation
async def purchase(saga: Saga, items: list[str]) -> list[str]:
    print("a stray print")
    await saga.step(authorize_card, ORDER, undo=void_card)
    tasks = (saga.delegate("agent", item, name=item, undo=release_seat) for item in items)
    return [reply.text for reply in await saga.gather(*tasks)]
