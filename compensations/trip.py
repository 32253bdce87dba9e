"""Each works from the step's key, for the step's result may never have been learned."""

from temporalio import activity

from activities.trip import Hold, Order, put
from countermand import Reply, Undo


@activity.defn
async def void_card(undo: Undo[Order, Hold]) -> None:
    # The bank remembers a voided key, and refuses a hold that arrives under it later.
    (await put(f"holds/{undo.step_key}/void")).raise_for_status()


@activity.defn
async def release_seat(undo: Undo[str, Reply]) -> None:
    await _release("airline", undo)


@activity.defn
async def release_room(undo: Undo[str, Reply]) -> None:
    await _release("hotel", undo)


async def _release(supplier: str, undo: Undo[str, Reply]) -> None:
    task = undo.result.task_id if undo.result else None
    text = f"Release what you hold for {undo.input!r} (task {task}): {undo.reason.code}."
    (await put(f"letters/{undo.step_key}", {"to": supplier, "text": text})).raise_for_status()
