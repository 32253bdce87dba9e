"""The user's code in the recorded histories, from 0.3.0 on. To change it is to strand them."""

import contextlib
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from countermand import Messages, Saga, StepFailed, Undo, delegation, effect, history
from tests.upgrades.delegations import dismiss, leg, linger, release, reserve, side_trip


@activity.defn
async def take_back(undo: Undo[dict, str]) -> None:
    pass


@effect(undo=take_back, omit=["card"])
async def charge(amount: int, card: str) -> str:
    return f"{amount} charged"


@effect(undo=take_back, approve=lambda amount: amount > 50, on_decline="continue")
async def refund(amount: int) -> str:
    return f"{amount} refunded"


@effect(irreversible=True)
async def notify(text: str) -> str:
    return "sent"


@activity.defn
async def clerk(amount: int) -> str:
    """Any agent, inside one step."""
    await charge(amount, "4242")
    return str(await refund(amount))


@delegation
async def counter(saga: Saga) -> None:
    await refund(5)
    await saga.step(clerk, 80, read_only=True)
    await refund(90)
    await saga.delegate("agent", "waits", name="guide")


@delegation
async def unattended(saga: Saga) -> None:
    once, second = RetryPolicy(maximum_attempts=1), timedelta(seconds=1)
    with saga.as_step("untaken", retry_policy=once), contextlib.suppress(ActivityError):
        await workflow.execute_activity(
            reserve,
            "untaken",
            task_queue="nobody",
            schedule_to_start_timeout=second,
            start_to_close_timeout=second,
        )
    with contextlib.suppress(StepFailed):
        await saga.step(linger, "silent", heartbeat_timeout=1, retry_policy=once)
    await saga.delegate("agent", "waits", name="guide")


@delegation(keep_on=["budget-exceeded"])
async def tour(saga: Saga, last: str) -> str:
    await saga.step(reserve, "card", name="card", undo=release)
    await saga.step(clerk, 10, read_only=True)
    await saga.gather(
        saga.delegate(leg, "train", name="leg"),
        saga.branch(side_trip, "museum", name="side"),
        saga.delegate("agent", "quick", name="hare", undo=dismiss),
    )
    await notify("booked")
    await saga.step(reserve, last, name="last", undo=release)
    await saga.approve("Go?")
    return (await saga.delegate("agent", last, name="guide", undo=dismiss)).text


@delegation
async def chat(saga: Saga, text: str) -> str:
    """A loop with no model. It makes a reservation, and gives the text to the agent."""
    said = [*await history(), {"role": "user", "content": text}]
    with Messages("plain", said) as messages:
        with Messages.call("call", "reserve", {"what": text}) as call:
            call.result = await saga.step(reserve, text, name="card", undo=release)
        await saga.delegate("agent", text, name="guide", undo=dismiss)
        messages.add([{"role": "assistant", "content": (reply := f"{len(said)} messages")}])
    return reply
