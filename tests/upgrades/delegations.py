"""The user's code in the recorded histories. To change it is to strand them."""

import asyncio
import contextlib
import threading
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from countermand import Reply, Saga, StepFailed, Undo, delegation
from countermand.adapters import Adapter, NoEvidence, Task

undos_may_end = asyncio.Event()
lingering_may_end = asyncio.Event()
threads_may_end = threading.Event()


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


@activity.defn
def block(what: str) -> str:
    """A worker cannot end a thread."""
    threads_may_end.wait()
    return what


@activity.defn
async def release_later(undo: Undo[str, str]) -> None:
    raise ApplicationError("the service is down")


@activity.defn
async def release_slowly(undo: Undo[str, str]) -> None:
    await lingering_may_end.wait()


@activity.defn
async def measure(text: str) -> int:
    return len(text)


@activity.defn
async def forget(undo: Undo[str, int]) -> None:
    pass


@activity.defn
async def call_tool(what: str) -> dict[str, str]:
    return {"result": await reserve(what)}


@delegation
async def stay(saga: Saga, what: str) -> None:
    await saga.step(reserve, what, name="card", undo=release)
    await saga.delegate("agent", "waits", name="guide")


@delegation
async def visit(saga: Saga) -> None:
    await saga.step(reserve, "room", name="room", undo=release)
    await saga.delegate(leg, "bus", name="leg")
    await saga.delegate("agent", "held", name="host", undo=dismiss)


@delegation
async def holiday(saga: Saga, ending: str) -> None:
    await saga.step(reserve, "card", name="card", undo=release)
    await saga.delegate(visit, name="visit", **({"adopt": False} if ending == "declared" else {}))
    if ending == "fails":
        await saga.step(reserve, "nothing", name="upgrade")
    await saga.delegate("agent", "waits", name="guide")


@delegation
async def outage(saga: Saga) -> None:
    await saga.step(reserve, "card", name="card", undo=release)
    await saga.step(reserve, "room", name="room", undo=release_later, undo_attempts=2)
    await saga.delegate("agent", "waits", name="guide")


@delegation
async def in_flight(saga: Saga, seconds: float) -> None:
    await saga.step(reserve, "card", name="card", undo=release)
    await saga.gather(
        saga.step(linger, "room", name="room", undo=release, timeout=seconds),
        saga.step(linger, "note", name="note", timeout=seconds),
    )


@delegation
async def committed(saga: Saga, acts_first: bool) -> None:
    await saga.step(reserve, "card", name="card", undo=release)
    await saga.step(reserve, "room", name="room", undo=release)
    await saga.commit()
    if acts_first:
        await saga.step(reserve, "ticket", name="ticket")
    await saga.step(reserve, "nothing", name="letter")


@delegation
async def sending(saga: Saga) -> None:
    await saga.step(reserve, "card", name="card", undo=release)
    await saga.step(reserve, "nothing", name="letter", irreversible=True)


@delegation
async def overdue(saga: Saga) -> None:
    brief = {"timeout": 0.2, "retry_policy": RetryPolicy(maximum_attempts=2)}
    await saga.step(reserve, "card", name="card", undo=release)
    await saga.step(
        reserve, "room", name="room", undo=release_slowly, undo_timeout=0.3, undo_attempts=2
    )
    for step in (linger, block):
        for undo in (release, None):
            with contextlib.suppress(StepFailed):
                await saga.step(step, "late", undo=undo, **brief)
    await saga.delegate("agent", "waits", name="guide")


@delegation
async def between_attempts(saga: Saga) -> None:
    patient = RetryPolicy(initial_interval=timedelta(hours=1))
    await saga.step(linger, "late", timeout=0.2, retry_policy=patient)


@delegation
async def declaring(saga: Saga) -> None:
    minute = {"start_to_close_timeout": timedelta(minutes=1)}
    for what in ("seat", "room"):
        with saga.as_step(what, matching="call_*", undo=release, input=what, result_key="result"):
            await workflow.execute_activity(call_tool, what, **minute)
    with saga.as_step("search"), contextlib.suppress(ActivityError):
        await workflow.execute_activity(call_tool, "nothing", **minute)
    await saga.delegate("agent", "waits", name="guide")


@delegation
async def in_turns(saga: Saga) -> None:
    await saga.gather(
        saga.step(reserve, "first", name="first", undo=release),
        saga.delegate(leg, "train", name="leg"),
        saga.branch(side_trip, "museum", name="side"),
        saga.step(linger, "held", name="held", undo=release),
        saga.delegate("agent", "waits", name="guide", undo=dismiss),
        saga.step(reserve, "last", name="last", undo=release),
        saga.delegate("agent", "quick", name="hare", undo=dismiss),
        saga.delegate(leg, "bus", name="last-leg"),
        limit=2,
    )


@delegation
async def bulky(saga: Saga, text: str) -> None:
    saga.emit("copy", text)
    await saga.step(measure, text, undo=forget)
    await saga.delegate("agent", "waits", name="guide", undo=dismiss)


@delegation
async def recalled(saga: Saga) -> None:
    await saga.delegate("agent", "quick", name="seat", undo={"release": "that seat"})
    await saga.delegate("agent", "waits", name="guide", undo={"release": "that guide"})


@delegation
async def errand(saga: Saga, message: str) -> None:
    await saga.delegate("agent", message, name="guide", undo=dismiss)


class Forgetful(Adapter):
    kind = "forgetful"
    is_canceled = False

    async def start(self, request):
        return "task"

    async def read(self, task_id):
        if self.is_canceled:
            raise NoEvidence("the service forgets a task that is cancelled")
        return Task(state="working", text="so far")

    async def cancel(self, task_id):
        self.is_canceled = True
