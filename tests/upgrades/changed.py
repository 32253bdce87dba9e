"""A deploy that strands the runs of `delegations.stay`."""

import asyncio

from countermand import Saga, delegation


@delegation
async def stay(saga: Saga, what: str) -> None:
    await asyncio.sleep(1)
