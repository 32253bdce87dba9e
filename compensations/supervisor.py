"""The undo of both reservations. It works from the step's key, as the result may be unknown."""

from temporalio import activity

from activities.supervisor import Reservation
from activities.trip import put
from countermand import Undo


@activity.defn
async def release_deposit(undo: Undo[Reservation, str]) -> None:
    (await put(f"holds/{undo.step_key}/void")).raise_for_status()
