"""The user's code in the recorded histories. To change it is to strand them."""

import asyncio
import contextlib
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from countermand import Reply, Saga, StepFailed, Undo, delegation

undos_may_end = asyncio.Event()
lingering_may_end = asyncio.Event()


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


@activity.defn
async def linger(what: str) -> str:
    await lingering_may_end.wait()
    return what


@workflow.defn(sandboxed=False)
class Plain:
    @workflow.run
    async def run(self, waits: bool) -> None:
        await workflow.wait_condition(lambda: not waits)


@delegation
async def pinned(saga: Saga) -> None:
    await saga.step(reserve, "disk", undo=release, host=await saga.host())
    await saga.delegate("agent", "waits", name="guide")


@delegation
async def impatient(saga: Saga) -> None:
    async def person(saga: Saga) -> str:
        return await saga.ask("Which?")

    await saga.race(saga.branch(person), saga.delegate("agent", "quick", name="hare"))
    await saga.delegate("agent", "waits", name="guide")


@delegation
async def native(saga: Saga) -> None:
    minute = {"start_to_close_timeout": timedelta(minutes=1)}
    await workflow.execute_activity(reserve, "raw", **minute)
    await workflow.execute_local_activity(reserve, "local", **minute)
    await workflow.execute_child_workflow(Plain.run, False)
    await saga.step(reserve, "card", name="card", undo=release)
    try:
        await asyncio.gather(
            workflow.execute_activity(linger, "raw", **minute),
            workflow.execute_child_workflow(Plain.run, True),
            saga.delegate("agent", "waits", name="guide"),
        )
    finally:
        await workflow.execute_activity(reserve, "clean-up", **minute)


@delegation
async def careless(saga: Saga) -> None:
    saga.step(reserve, "forgotten", undo=release)
    spare = saga.step(reserve, "spare", undo=release)  # noqa: F841
    await saga.race(*(saga.delegate(leg, name, name=name) for name in ("bus", "train")))
    with contextlib.suppress(StepFailed):
        await saga.step(linger, "late", timeout=0.2, retry_policy=RetryPolicy(maximum_attempts=1))
    await saga.delegate("agent", "waits", name="guide")


@delegation
async def stubborn_relay(saga: Saga, depth: int) -> None:
    if depth:
        await saga.delegate(stubborn_relay, depth - 1, name="relay")
    else:
        await saga.step(reserve, "slow", name="card", undo=release)
        await saga.delegate("agent", "waits", name="guide")


@delegation
async def rounds(saga: Saga, left: int) -> None:
    await saga.step(reserve, "seat", undo=release, independent=True)
    if left:
        await saga.continue_as_new(left - 1)
    await saga.delegate("agent", "waits", name="guide")
