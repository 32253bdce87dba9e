"""The feed makes a cancel quicker, and changes nothing else."""

import asyncio
import threading
from datetime import timedelta
from itertools import takewhile

import pytest
from temporalio import activity
from temporalio.client import WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from countermand import ChildFailed, Saga, StepFailed, delegation
from countermand.addons.feed import client as feed
from countermand.addons.feed.rules import FeedEntry
from countermand.client.history.reader import kind
from countermand.model import names
from countermand.model.values import Reason
from countermand.saga import workflow
from countermand.testing import Behaviour
from tests.support import fleet as support
from tests.support import steps
from tests.support.fleet import effects, eventually, shown, stops
from tests.support.steps import act, ask, do, recall

pytestmark = pytest.mark.heavy

PASSED_ON = threading.Event()


@delegation
async def leaf(saga: Saga, name: str) -> None:
    try:
        await ask(saga, name)
    except ChildFailed:
        await do(saga, "fallback")


@delegation
async def middle(saga: Saga) -> None:
    try:
        await saga.delegate(leaf, "deep")
    except ChildFailed:
        await do(saga, "fallback")


@delegation
async def sluggish(saga: Saga) -> None:
    try:
        await saga.delegate(middle)
    except asyncio.CancelledError:  # A `finally` would also block whoever collects it as garbage.
        PASSED_ON.wait(60)  # Holds the workflow task that would pass the cancel on.
        raise


@delegation
async def top(saga: Saga) -> None:
    await saga.delegate(sluggish)


async def under_way(run, count=1):
    await shown(run, lambda outcome: len(outcome.artifacts) == count)


async def entries(fleet):
    reader = feed.FeedReader((await fleet.client()).temporal, fleet.queue)
    return [entry async for entry, _ in reader.read(wait=False)]


@pytest.mark.parametrize("door", ["client", "signal"])
async def test_a_deep_agent_is_told_at_once_and_its_run_starts_no_fallback(
    fleet, agent, book, door
):
    agent.behaviour = Behaviour(then="wait")
    PASSED_ON.clear()
    await fleet.serve(top)
    run = await fleet.start("top")
    try:
        await under_way(run)
        handle = await fleet.handle(run)
        await (
            run.cancel(by="shop") if door == "client" else handle.signal("cancel", {"by": "shop"})
        )
        [told] = await agent.wait_for("cancel")
        deep = (await fleet.client()).run(f"{run.id}/sluggish/middle/leaf")
        early = await shown(deep, lambda outcome: outcome.reason)
        await asyncio.sleep(1)  # Time for it to close, and its parent to go wrong, if they would.
        assert (early.reason.by, stops(early)) == ("shop", {"deep": "confirmed"})
        assert (await deep.show()).state == "canceling"
    finally:
        PASSED_ON.set()
    outcome = await run.outcome()
    assert told.detail["countermand"]["reason"]["by"] == "shop" and book.begun == []
    [task] = outcome.children[0].children[0].children[0].children
    assert (outcome.clean, task.stop, task.detail) == (True, "confirmed", None)
    assert told.task_id in {read.task_id for read in agent.entries("get")}
    lines = [line.what for line in (await run.audit()).lines if line.source.endswith("/deep")]
    assert lines == ["told", "stopped"]


@pytest.mark.parametrize(
    ("on_cancel", "stop"), [("stop-when-asked-again", "confirmed"), ("keep-working", "unconfirmed")]
)
async def test_an_agent_that_does_not_stop_at_once_is_asked_again(fleet, agent, on_cancel, stop):
    agent.behaviour = Behaviour(then="wait", on_cancel=on_cancel)
    PASSED_ON.set()
    run = await fleet.start(top, grace=60 if stop == "confirmed" else 2)
    await under_way(run)
    await run.cancel()
    outcome = await run.outcome()
    [task] = outcome.children[0].children[0].children[0].children
    assert (task.stop, outcome.clean) == (stop, not agent.working)
    assert len(agent.entries("cancel")) > 1


async def reset(fleet, id, before="the end"):
    """To the last workflow task that completed before an event of that kind."""
    temporal = (await fleet.client()).temporal
    events = (await temporal.get_workflow_handle(id).fetch_history()).events
    events = takewhile(lambda event: before not in kind(event), events)
    *_, last = (e for e in events if kind(e) == "workflow_task_completed_event_attributes")
    await support.reset(temporal, id, lambda event: event.event_id == last.event_id - 1)


async def test_a_root_that_was_reset_still_stops_its_tree_with_no_fallback(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    PASSED_ON.set()
    run = await fleet.start(top, grace=1)
    await under_way(run)
    await reset(fleet, run.id)
    await run.cancel()
    await shown(run, lambda outcome: outcome.clean)  # Only its follow-up can reach the child.
    assert book.begun == [] and not agent.working


async def test_a_child_that_is_reset_to_before_its_parents_cancel_does_not_wait_for_ever(
    fleet, agent, monkeypatch
):
    monkeypatch.setattr(workflow, "_PARENT_PATIENCE", 0.1)
    agent.behaviour = Behaviour(then="wait")
    PASSED_ON.clear()
    run = await fleet.start(top)
    deep = (await fleet.client()).run(f"{run.id}/sluggish/middle/leaf")
    try:
        await under_way(run)
        await run.cancel()
        await shown(deep, lambda outcome: outcome.reason)
    finally:
        PASSED_ON.set()
    await run.outcome()
    await reset(fleet, deep.id, before="cancel_requested")
    assert (await deep.outcome()).state == "canceled"


async def test_an_agent_that_fails_by_itself_still_gets_its_fallback(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    PASSED_ON.set()
    run = await fleet.start(top)
    await under_way(run)
    agent.tasks[0].stop()
    assert (await run.outcome()).state == "completed" and book.log == ["+fallback"]


@delegation
async def committed(saga: Saga) -> None:
    await saga.commit()
    await saga.delegate(leaf, "committed")


@delegation
async def mixed(saga: Saga) -> None:
    await saga.gather(
        saga.delegate(committed),
        saga.delegate(leaf, "finishing", on_cancel="finish"),
        saga.delegate(leaf, "detached", on_cancel="detach"),
        saga.delegate(leaf, "over"),
        saga.delegate(leaf, "plain"),
    )


@delegation
async def above(saga: Saga) -> None:
    await saga.delegate(mixed)


async def test_no_agent_is_told_below_work_that_is_exempt_or_over(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    run = await fleet.start(above, grace=600)
    await agent.wait_for("replied", 5)
    await under_way(run, 5)
    agent.release("over")
    await shown(run, lambda outcome: outcome.children[0].children[3].state == "completed")
    await run.cancel()
    await shown(run, lambda outcome: outcome.children[0].children[-1].stop == "confirmed")
    agent.release("committed")
    agent.release("finishing")
    assert (await run.outcome()).clean
    assert {entry.message for entry in agent.entries("cancel")} == {"plain"}
    assert [task.message for task in agent.working] == ["detached"]


@delegation
async def relay(saga: Saga, levels: int) -> None:
    if levels:
        await saga.delegate(relay, levels - 1, adopt=True)
        return
    await ask(saga, "draft", undo=recall)
    await saga.commit()
    await saga.step(act, "publish", irreversible=True)


async def test_a_task_that_a_cancel_cut_short_is_not_acted_on_as_a_success(fleet, agent, book):
    agent.behaviour = Behaviour(then="run", on_cancel="complete")
    run = await fleet.start(relay, 8)
    await under_way(run)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean) == ("canceled", True)
    assert book.log == ["-draft"]


@activity.defn
async def grind() -> None:
    steps.current.begun.append("grind")
    try:
        while True:
            activity.heartbeat()
            await asyncio.sleep(0.05)
    finally:
        steps.current.log.append(f"cancelled: {activity.is_cancelled()}")


@delegation
async def mill(saga: Saga) -> None:
    try:
        await saga.step(grind)
    except StepFailed:
        await do(saga, "fallback")


@delegation
async def slow_owner(saga: Saga) -> None:
    try:
        await saga.delegate(mill)
    finally:
        PASSED_ON.wait(60)


async def test_a_deep_step_that_heartbeats_is_stopped_at_once_with_no_fallback(fleet, book):
    PASSED_ON.clear()
    run = await fleet.start(slow_owner)
    try:
        await book.reached("grind")
        await run.cancel(by="shop")
        early = await shown((await fleet.client()).run(f"{run.id}/mill"), lambda o: o.reason)
    finally:
        PASSED_ON.set()
    outcome = await run.outcome()
    assert early.reason.by == "shop" and book.log == ["cancelled: True"]
    assert outcome.clean and effects(outcome.children[0]) == {"grind": "attempted"}


async def test_a_worker_that_takes_a_watch_over_learns_why_the_task_ended(
    fleet, agent, book, monkeypatch
):
    async def dead(self, wait):
        raise ConnectionError
        yield

    monkeypatch.setattr(feed.FeedReader, "read", dead)
    agent.behaviour = Behaviour(then="wait")
    PASSED_ON.clear()
    async with fleet.serving(top):
        run = await fleet.start(top)
        await under_way(run)
    await run.cancel(by="shop")
    agent.task().stop()  # As the first worker would have had it do, just before it died.
    await fleet.serve(top)
    deep = (await fleet.client()).run(f"{run.id}/sluggish/middle/leaf")
    try:
        await shown(deep, lambda outcome: outcome.reason or outcome.steps)
    finally:
        PASSED_ON.set()
    assert (await run.outcome()).clean and book.begun == []


async def test_each_of_several_workers_tells_its_own_tasks_once(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    PASSED_ON.clear()
    for _ in range(2):
        await fleet.serve(top)
    runs = [await fleet.start(top) for _ in range(2)]
    try:
        await asyncio.gather(*map(under_way, runs))
        await runs[0].cancel()
        await agent.wait_for("canceled")
        assert len(agent.working) == 1
        await runs[1].cancel()
        await agent.wait_for("canceled", 2)
    finally:
        PASSED_ON.set()
    assert [(await run.outcome()).clean for run in runs] == [True, True]


async def test_only_an_accepted_cancel_makes_an_entry(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait", on_cancel="stop-slowly")
    await fleet.serve(committed, leaf)
    late, open_run = await fleet.start(committed), await fleet.start(leaf, "plain")
    await asyncio.gather(under_way(late), under_way(open_run))
    await open_run.forecast()
    assert (await late.cancel()).answer == "too-late" and await entries(fleet) == []
    answers = [(await open_run.cancel(code)).answer for code in ("first", "second")]
    assert answers == ["accepted", "already-canceling"]
    assert [entry.reason.code for entry in await entries(fleet)] == ["first"]
    await open_run.outcome()
    assert [task.message for task in agent.working] == ["committed"]


async def test_readers_lose_no_entry_as_the_feed_rolls_over_or_they_reconnect(fleet, monkeypatch):
    monkeypatch.setattr(feed, "_EVENTS", 10)
    temporal = (await fleet.client()).temporal
    readers = [feed.FeedReader(temporal, fleet.queue) for _ in range(3)]
    heard = [[], [], []]

    async def read(number, wait):
        async for entry, _ in readers[number].read(wait):
            heard[number].append(int(entry.execution))

    async def follow(number):
        while True:
            await read(number, wait=True)

    await asyncio.gather(*(read(number, wait=False) for number in range(3)))
    following = [asyncio.create_task(follow(number)) for number in range(2)]
    handle = temporal.get_workflow_handle(names.feed_id(fleet.queue))
    await handle.signal(names.FEED_ENTRY, "not an entry")
    for number in range(40):
        entry = FeedEntry(reason=Reason(code="c"), execution=str(number))
        await feed.write(temporal, fleet.queue, entry)
        if number == 20:
            await handle.terminate()
            await eventually(lambda: is_open(handle))
    await eventually(lambda: len(heard[0]) == len(heard[1]) == 40)
    for task in following:
        task.cancel()
    await read(2, wait=False)
    assert heard == [list(range(40))] * 3
    assert (await handle.describe()).history_length < 20


async def is_open(handle):
    return (await handle.describe()).close_time is None


async def test_entries_that_come_at_once_share_signals_and_each_is_read(fleet):
    temporal = (await fleet.client()).temporal
    reader = feed.FeedReader(temporal, fleet.queue)
    assert not [each async for each in reader.read(wait=False)]
    entries = [FeedEntry(reason=Reason(code="test"), execution=str(n)) for n in range(250)]
    await asyncio.gather(*(feed.write(temporal, fleet.queue, each) for each in entries))
    assert [entry async for entry, _ in reader.read(wait=False)] == entries
    described = await temporal.get_workflow_handle(names.feed_id(fleet.queue)).describe()
    assert described.history_length < 10


async def test_a_burst_reaches_the_feed_though_it_has_slowed_temporal(fleet, monkeypatch):
    temporal, signal = (await fleet.client()).temporal, WorkflowHandle.signal

    async def slowed(self, name, *, args, rpc_timeout):
        if rpc_timeout < timedelta(seconds=3):
            await asyncio.sleep(0)  # The rest of the burst comes meanwhile.
            raise RPCError("timeout expired", RPCStatusCode.DEADLINE_EXCEEDED, b"")
        await signal(self, name, args=args, rpc_timeout=rpc_timeout)

    reader = feed.FeedReader(temporal, fleet.queue)
    assert not [each async for each in reader.read(wait=False)]
    monkeypatch.setattr(WorkflowHandle, "signal", slowed)
    entries = [FeedEntry(reason=Reason(code="test"), execution=str(n)) for n in range(50)]
    await asyncio.gather(*(feed.write(temporal, fleet.queue, each) for each in entries))
    assert [entry async for entry, _ in reader.read(wait=False)] == entries


async def test_a_feed_that_hangs_lets_every_writer_go(fleet, monkeypatch):
    temporal = (await fleet.client()).temporal
    monkeypatch.setattr(feed, "_LONGEST_WAIT", 0.1)
    monkeypatch.setattr(WorkflowHandle, "signal", lambda *_, **__: asyncio.Event().wait())
    entries = [FeedEntry(reason=Reason(code="test"), execution=str(n)) for n in range(250)]
    async with asyncio.timeout(20):
        await asyncio.gather(*(feed.write(temporal, fleet.queue, each) for each in entries))
