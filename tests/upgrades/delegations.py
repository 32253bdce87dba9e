"""The user's code in the recorded histories. To change it is to strand them."""

import asyncio

from temporalio import activity
from temporalio.exceptions import ApplicationError

from countermand import Reply, Saga, StepFailed, Undo, delegation

undos_may_end = asyncio.Event()


@activity.defn
async def reserve(what: str) -> str:
    if what == "nothing":
        raise ApplicationError("there is none", non_retryable=True)
    return f"{what} reserved"


@activity.defn
async def release(undo: Undo[str, str]) -> None:
    if undo.input == "stuck":
        raise ApplicationError("it is stuck", non_retryable=True)
    if undo.input == "slow":
        await undos_may_end.wait()


@activity.defn
async def dismiss(undo: Undo[str, Reply]) -> None:
    pass


@delegation
async def leg(saga: Saga, what: str) -> str:
    saga.spend(usd="0.25")
    return await saga.step(reserve, what, name="seat", undo=release)


async def side_trip(saga: Saga, what: str) -> str:
    saga.emit("note", {"about": what})
    return await saga.step(reserve, what, name="bus", undo=release)


@delegation(deadline="1d", budget="10")
async def journey(saga: Saga, wishes: list[str]) -> str:
    first, message = wishes
    await saga.step(reserve, first, name="card", undo=release)
    try:
        await saga.step(reserve, "nothing", name="upgrade", undo=release)
    except StepFailed:
        saga.progress("no upgrade")
    await saga.gather(
        saga.delegate(leg, "train", name="leg", adopt=True),
        saga.branch(side_trip, "museum", name="side"),
    )
    await saga.delegate("agent", message, name="guide", undo=dismiss)
    await saga.race(
        saga.delegate("agent", "quick", name="hare"),
        saga.delegate("agent", "waits", name="tortoise", undo=dismiss),
    )
    await saga.approve("Go?", timeout="1h")
    await saga.commit()
    return await saga.step(reserve, "ticket", name="ticket", irreversible=True)


@delegation
async def relay(saga: Saga, depth: int) -> None:
    await (saga.delegate(relay, depth - 1) if depth else saga.delegate("agent", "waits"))
