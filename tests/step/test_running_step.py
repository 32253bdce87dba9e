"""Steps that stream, spend and stop."""

import asyncio
import threading
import time
from datetime import timedelta
from decimal import Decimal

import pytest
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from countermand import Saga, StepFailed, Undo, UsageError, current_saga, current_step, delegation
from tests.support import steps
from tests.support.fleet import effects, shown
from tests.support.steps import act, do, revert

pytestmark = pytest.mark.usefixtures("book")
QUICKLY = RetryPolicy(initial_interval=timedelta(milliseconds=1), maximum_attempts=3)
MINUTE = timedelta(minutes=1)


@activity.defn
async def write(name: str) -> str:
    step = current_step()
    step.progress("thinking")
    for word in ("one ", "two "):
        step.emit("draft", word)
        step.spend(tokens=5, estimated=True)
    try:
        await steps.current.write(f"+{name}")
    except asyncio.CancelledError:
        steps.current.log.append(f"cut {name}")
        raise
    step.spend("0.25", 7)
    return f"{step.principal} {step.labels}"


@delegation
async def writing(saga: Saga, on_cancel: str) -> list:
    said = await saga.step(write, "a", undo=revert, on_cancel=on_cancel)
    return [said, current_saga().id, saga.principal, saga.labels]


def texts(outcome):
    return [(each.source, each.name, each.text, each.complete) for each in outcome.artifacts]


async def test_a_step_streams_its_output_and_an_exact_cost_replaces_its_estimates(fleet, book):
    book.hold("+a")
    run = await fleet.start(writing, "wait", principal="ann", labels={"tenant": "acme"})
    live = await shown(run, lambda outcome: outcome.spend.tokens)
    assert texts(live) == [("write", "draft", "one two ", False)]
    assert (live.spend.tokens, live.spend.estimated) == (10, ["write"])
    book.release()
    outcome = await run.outcome()
    assert outcome.result == ["ann {'tenant': 'acme'}", run.id, "ann", {"tenant": "acme"}]
    assert texts(outcome) == [("write", "draft", "one two ", True)]
    assert outcome.spend.plain() == {"usd": "0.25", "tokens": 7}
    told = [(e.type, e.source) async for e in run.events() if e.type in ("artifact", "progress")]
    assert set(told) == {("artifact", "write"), ("progress", "write")}


@pytest.mark.parametrize("feed_fault", ["sound", "dead"])
@pytest.mark.parametrize("door", ["client", "button", "budget"])
async def test_an_interrupted_step_keeps_its_output_and_is_undone(fleet, book, door):
    book.hold("+a")
    run = await fleet.start(writing, "interrupt", budget={"tokens": 9 if door == "budget" else 99})
    await book.reached("+a")
    if door != "budget":
        await (run if door == "client" else await fleet.handle(run)).cancel()
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, book.log) == ("canceled", True, ["cut a", "-a"])
    assert texts(outcome) == [("write", "draft", "one two ", False)]
    spend = outcome.spend
    assert (spend.tokens, spend.estimated, spend.unreported) == (10, ["write"], [])


@activity.defn
async def sleep_for_ever() -> None:
    steps.current.begun.append("sleep")
    try:
        await asyncio.Event().wait()
    finally:
        steps.current.log.append(f"by heartbeat: {activity.cancellation_details().not_found}")


@delegation
async def racing(saga: Saga) -> None:
    await saga.race(saga.step(sleep_for_ever, on_cancel="interrupt"), do(saga, "winner"))


async def test_a_losers_step_is_interrupted_through_the_feed(fleet, book, monkeypatch):
    monkeypatch.setattr("countermand.worker.steps.attempts._Heartbeats.heartbeat", lambda *_: None)
    book.hold("+winner")
    run = await fleet.start(racing, grace=5)
    await book.reached("sleep")
    book.release()
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, len(book.log)) == ("completed", True, 2)
    assert outcome.spend.unreported == ["sleep_for_ever"]


@activity.defn
def count_until_cancelled() -> str:
    step = current_step()
    threads = [
        threading.Thread(target=lambda: [step.emit("dots", ".") for _ in range(500)]) for _ in "ab"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    steps.current.begun.append("counting")
    while not step.cancelling:
        time.sleep(0.01)
    step.emit("dots", "\ud83d")
    return "stopped by itself"


@delegation
async def counting(saga: Saga) -> None:
    await saga.step(count_until_cancelled)


@pytest.mark.parametrize("feed_fault", ["sound", "dead"])
async def test_an_awaited_step_in_a_thread_sees_that_it_is_being_cancelled(fleet, book):
    run = await fleet.start(counting)
    await book.reached("counting")
    await run.cancel()
    outcome = await run.outcome()
    assert outcome.clean and effects(outcome) == {"count_until_cancelled": "kept"}
    assert outcome.artifacts[0].text == "." * 1000 + "?"


@activity.defn
async def lingers(then: str) -> None:
    step = current_step()
    steps.current.begun.append("lingering")
    while not step.cancelling:
        await asyncio.sleep(0.01)
    steps.current.begun.append("still here")
    try:
        while True:
            if then == "heartbeats":
                activity.heartbeat()
            await asyncio.sleep(0.01)
    finally:
        steps.current.begun.append("ended")


@delegation
async def lingering(saga: Saga, then: str) -> None:
    await saga.step(lingers, then)


@pytest.mark.parametrize("feed_fault", ["dead"])
@pytest.mark.parametrize("then", ["heartbeats", "loses its worker"])
async def test_an_awaited_step_outlasts_a_cancel_until_it(fleet, book, then):
    """With WORKER_COMMANDS=on, its worker has had the cancel, and is not sent another."""
    async with fleet.serving(lingering, lingers):
        run = await fleet.start(lingering, then)
        await book.reached("lingering")
        await run.cancel()
        await book.reached("still here")
        if then == "heartbeats":
            await book.reached("ended")
    assert book.begun == ["lingering", "still here", "ended"]


@activity.defn
async def flaky() -> None:
    step, attempt = current_step(), activity.info().attempt
    step.emit("draft", f"attempt {attempt}")
    step.spend(tokens=10)
    if attempt == 1:
        step.emit("notes", "only the first has these")
        raise ConnectionError


@delegation
async def retrying(saga: Saga) -> None:
    await saga.step(flaky, retry_policy=QUICKLY)


@delegation
async def above(saga: Saga) -> None:
    await saga.delegate(retrying)


async def test_a_retry_replaces_the_output_and_adds_to_the_spend(fleet):
    run = await fleet.start(above)
    outcome = await run.outcome()
    assert texts(outcome) == [("retrying/flaky", "draft", "attempt 2", True)]
    assert outcome.spend.plain() == {"tokens": 20}
    child = await (await fleet.client()).run(f"{run.id}/retrying").show()
    assert [artifact.text for artifact in child.artifacts] == ["attempt 2"]


@activity.defn
async def chatter() -> None:
    step = current_step()
    for _ in range(5000):
        step.emit("draft", "word ")
        step.spend("0.001", 1)
        await asyncio.sleep(0)


@delegation
async def chatty(saga: Saga) -> None:
    await saga.step(chatter)


async def test_many_small_pieces_of_output_keep_history_small(fleet):
    run = await fleet.start(chatty)
    outcome = await run.outcome()
    assert outcome.artifacts[0].text == "word " * 5000
    assert (outcome.spend.usd, outcome.spend.tokens) == (Decimal(5), 5000)
    # It grows with the time that the step takes. Unbatched, each piece would be an event or more.
    assert (await (await fleet.handle(run)).describe()).history_length < 1000


@activity.defn
async def enveloped(name: str) -> dict:
    activity.heartbeat()
    return {"body": {"value": await act(name)}}


@activity.defn
async def revert_named(undo: Undo[str, str]) -> None:
    await revert(undo)


async def framework_call(saga, name, **options):
    with saga.as_step(name, "envel*", input=name, result_key="body.value", **options):
        await workflow.execute_activity(enveloped, name, start_to_close_timeout=MINUTE)


@delegation
async def stubborn(saga: Saga) -> None:
    """A framework that retries whatever goes wrong."""
    await framework_call(saga, "a", undo=revert_named)
    while True:
        try:
            await framework_call(saga, "b", undo=revert_named)
        except (asyncio.CancelledError, ActivityError):
            continue


async def test_declared_steps_are_awaited_and_undone_and_none_starts_after_a_cancel(fleet, book):
    book.hold("+b")
    run = await fleet.start(stubborn)
    await book.reached("+b")
    await run.cancel()
    await shown(run, lambda outcome: outcome.state == "canceling")
    book.release()
    outcome = await run.outcome()
    assert outcome.clean and effects(outcome) == {"a": "undone", "b": "undone"}
    assert book.log == ["+a", "+b", "-b", "-a"] == book.begun
    assert (book.undos["b"].result, [book.undos["b"].step_key]) == ("B", book.keys["+b"])


@delegation
async def recovering(saga: Saga) -> list[str]:
    try:
        await framework_call(saga, "a", undo=revert_named)
    except ActivityError:
        await framework_call(saga, "b", irreversible=True)
    with saga.as_step("c", "another", undo=revert_named, input="c"):
        pass


async def test_a_declared_step_that_fails_is_undone_first_and_an_unused_undo_is_refused(
    fleet, book
):
    book.failing.add("+a")
    outcome = await (await fleet.start(recovering)).outcome()
    assert book.log == ["-a", "+b"] and effects(outcome) == {"a": "undone", "b": "irreversible"}
    assert outcome.error == "c declares an effect, and started no activity"
    assert outcome.artifacts[0].parts[0].data == "B"


@delegation
async def mistaken(saga: Saga) -> str:
    try:
        await saga.step(write, "a", on_cancel="finish")
    except (UsageError, StepFailed) as error:
        return str(error)


async def test_misuse_is_named(fleet):
    assert "'wait' or 'interrupt'" in (await (await fleet.start(mistaken)).outcome()).result
    for outside in (current_step, current_saga):
        with pytest.raises(UsageError, match=outside.__name__):
            outside()
