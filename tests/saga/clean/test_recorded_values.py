"""A replay may compute other values than the run had. What counts is what was recorded."""

import asyncio
import contextlib
import itertools
import uuid
from datetime import timedelta
from functools import partial

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetStickyTaskQueueRequest

from countermand import Saga, delegation
from countermand.ops.replay import ReplayCheck
from countermand.testing import Behaviour, SimulatedAgent
from tests.support.fleet import effects, eventually, shown
from tests.support.steps import act, recall, revert

pytestmark = pytest.mark.heavy

deployed = {}


@pytest.fixture(autouse=True)
def first_version():
    deployed.update(undo=revert, order=["flight", "room"])


def ref():
    return f"ref-{uuid.uuid4()}"


@contextlib.asynccontextmanager
async def restarting(fleet, delegation, input=None):
    """The block runs under one worker, and what follows it under another."""
    async with fleet.serving(delegation):
        yield await fleet.start(delegation, input)
    await fleet.serve(delegation)


async def asking(run):
    return await shown(run, lambda outcome: outcome.questions)


@delegation
async def booking(saga: Saga, how: str) -> None:
    if how == "declared":
        with saga.as_step("act", undo=revert, input=(name := ref())):
            await workflow.execute_activity(act, name, start_to_close_timeout=timedelta(minutes=1))
    else:
        name = ref() if how == "named" else None
        await saga.step(act, ref(), undo=deployed["undo"], name=name)
    await saga.ask(f"Go on with {ref()}?")
    if how == "continued":
        await saga.continue_as_new("plain")


@pytest.mark.parametrize("how", ["plain", "declared", "named"])
async def test_an_undo_gets_the_argument_that_its_step_had(fleet, book, how):
    async with restarting(fleet, booking, how) as run:
        [step] = (await asking(run)).steps
    await run.cancel()
    outcome = await run.outcome()
    assert len(book.log) == 2 and not book.standing
    assert outcome.clean and effects(outcome) == {step.name: "undone"}
    assert f"another argument for {step.name}" in outcome.warnings[0]


@delegation
async def many_bookings(saga: Saga) -> None:
    for _ in range(7):
        await saga.step(act, ref(), undo=revert)
    await saga.ask("Go on?")


async def test_the_warning_counts_the_steps_that_it_does_not_name(fleet, book):
    async with restarting(fleet, many_bookings) as run:
        await asking(run)
    await run.cancel()
    assert " and 2 more: undos get" in (await run.outcome()).warnings[0]


async def test_an_undo_that_a_deploy_has_dropped_still_runs(fleet, book):
    async with restarting(fleet, booking, "plain") as run:
        await asking(run)
        deployed["undo"] = None
    await run.cancel()
    assert effects(await run.outcome()) == {"act": "undone"} and not book.standing


async def test_the_recorded_argument_is_carried_into_a_new_history(fleet, book):
    async with restarting(fleet, booking, "continued") as run:
        await asking(run)
    await run.answer("yes")
    await shown(run, lambda outcome: len(outcome.steps) == 2 and outcome.questions)
    await run.cancel()
    assert (await run.outcome()).clean and len(book.log) == 4 and not book.standing


@delegation
async def above_booking(saga: Saga) -> None:
    await saga.delegate(booking, "plain", adopt=True)
    raise ValueError("no")


async def test_a_child_hands_its_parent_the_recorded_argument(fleet, book):
    async with restarting(fleet, above_booking) as run:
        await asking(run)
    await run.answer("yes")
    assert (await run.outcome()).clean and len(book.log) == 2 and not book.standing


@delegation
async def messaging(saga: Saga) -> None:
    await saga.delegate("agent", ref(), undo=recall)
    await saga.ask("Go on?")


async def test_an_agents_undo_gets_the_message_that_was_sent(fleet, book, agent):
    async with restarting(fleet, messaging) as run:
        await asking(run)
    await run.cancel()
    assert (await run.outcome()).clean
    [message] = book.undos
    assert agent.task(message)


async def test_a_message_that_is_sent_again_after_a_replay_is_the_same_message(fleet, book):
    async with SimulatedAgent(Behaviour(reply="dropped"), listing=False) as agent:
        fleet.config["agents"] = {"agent": {"a2a": agent.url, "lost_send": "resend"}}
        async with fleet.serving(messaging):
            run = await fleet.start(messaging)
            await agent.wait_for("started")
        agent.behaviour = Behaviour()
        await fleet.serve(messaging)
        await asking(run)
        await run.cancel()
        await run.outcome()
    [message] = book.undos
    assert len(agent.entries("send", message)) == len(agent.entries("send")) > 1


@delegation
async def queued(saga: Saga) -> None:
    await saga.gather(saga.branch(first), saga.step(act, ref(), undo=revert), limit=1)
    await saga.ask("Go on?")


async def first(saga):
    await saga.ask("Begin?")


@pytest.mark.parametrize("end", ["cancel", "terminate"])
async def test_work_that_starts_after_a_replay_is_undone_as_it_was_done(fleet, book, end):
    async with fleet.serving(queued):
        await asking(run := await fleet.start(queued))
    async with fleet.serving(queued):
        await run.answer("yes")
        await shown(run, lambda outcome: outcome.questions and book.log)
    await fleet.serve(queued)
    await getattr(await fleet.handle(run), end)()
    if end == "terminate":
        await run.wind_down()
    await shown(run, lambda outcome: outcome.clean)
    assert len(book.log) == 2 and not book.standing


@delegation
async def again_and_again(saga: Saga, how: str) -> None:
    for turn in itertools.count():
        saga.spend(tokens=next(prices))
        step, question = saga.step(act, ref(), undo=revert), partial(ask_for, turn)
        if how == "queued":  # It is entered by one worker, and sent by the next.
            await saga.gather(saga.branch(question, name=f"turn-{turn}"), step, limit=1)
        else:
            await step
            await question(saga)


async def ask_for(turn, saga):
    await saga.ask(str(turn))


@pytest.mark.parametrize("how", ["made", "queued"])
async def test_a_worker_that_gets_a_run_back_holds_to_what_another_did_meanwhile(fleet, book, how):
    await fleet.serve(again_and_again, identity="a")
    await fleet.serve(again_and_again, identity="b")
    handle = await fleet.handle(run := await fleet.start(again_and_again, how))
    temporal = (await fleet.client()).temporal
    to_any_worker = ResetStickyTaskQueueRequest(
        namespace=temporal.namespace, execution=WorkflowExecution(workflow_id=run.id)
    )
    for turn in itertools.count():
        before = await shown(run, lambda o, text=str(turn): text in [q.text for q in o.questions])
        events = (await handle.fetch_history()).events
        workers = "".join(e.workflow_task_completed_event_attributes.identity[:1] for e in events)
        if len(list(itertools.groupby(workers))) > 3:
            break
        await temporal.workflow_service.reset_sticky_task_queue(to_any_worker)
        await run.answer("yes")
    await run.cancel()
    outcome = await run.outcome()
    assert outcome.clean and not book.standing and outcome.spend == before.spend


prices = itertools.count(1)


@delegation
async def reporting(saga: Saga) -> None:
    saga.emit("receipt", ref())
    saga.spend(tokens=next(prices))
    await saga.ask("Go on?")


async def test_the_outcome_has_the_output_and_spend_that_watchers_saw(fleet):
    async with restarting(fleet, reporting) as run:
        before = await asking(run)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.artifacts, outcome.spend) == (before.artifacts, before.spend)


@delegation
async def looping(saga: Saga) -> None:
    for city in deployed["order"]:  # As over a set, whose order differs in another process.
        await saga.step(act, city, undo=revert)
        await saga.ask("Go on?")


async def test_a_replay_that_would_do_its_work_again_strands_the_run(fleet, book):
    async with restarting(fleet, looping) as run:
        await asking(run)
        deployed["order"] = ["room", "flight"]
    answering = asyncio.create_task(run.answer("yes"))
    outcome = await shown(run, lambda outcome: outcome.stranded or len(book.log) > 1)
    answering.cancel()
    assert book.log == ["+flight"] and "would repeat act" in outcome.warnings[0]
    await (await fleet.handle(run)).terminate()


@delegation
async def many(saga: Saga) -> None:
    steps = [saga.step(act, "a", undo=revert, **deployed["options"]) for _ in range(1900)]
    await saga.gather(saga.branch(first), *steps, limit=1)


@pytest.mark.parametrize("grows", [True, False])
async def test_a_replay_writes_as_many_pages_as_history_has_whatever_their_size(fleet, grows):
    long = {"timeout": 1e5 / 3, "undo_timeout": 1e5 / 3, "on_cancel": "interrupt"}
    deployed["options"] = {} if grows else long
    async with restarting(fleet, many) as run:
        await asking(run)
        deployed["options"] = long if grows else {}
    await run.cancel()
    outcome = await shown(run, lambda outcome: outcome.stranded or outcome.settled)
    assert (outcome.stranded, outcome.clean) == (None, True)


@delegation
async def pair(saga: Saga) -> list[str]:
    replies = await saga.gather(*(saga.delegate("agent", n, name=n) for n in deployed["order"]))
    return [reply.name for reply in replies]


async def test_work_that_a_deploy_has_swapped_strands_the_run(fleet, agent):
    agent.behaviour = Behaviour(then="wait")
    async with restarting(fleet, pair) as run:
        await shown(run, lambda outcome: len(outcome.artifacts) == 2)
        deployed["order"] = ["room", "flight"]
    await run.cancel()
    outcome = await shown(run, lambda outcome: outcome.stranded or outcome.settled)
    assert "started flight where this code starts room" in outcome.warnings[0]
    await eventually(lambda: not agent.working)
    await (await fleet.handle(run)).terminate()


async def test_replay_names_an_argument_that_differs(fleet, book):
    await asking(run := await fleet.start(booking, "plain"))
    check = ReplayCheck([booking], (await fleet.client()).config, "default")
    replayed = await check.check(await (await fleet.handle(run)).fetch_history())
    assert f"act was given the argument {book.log[0][1:]!r}; this code computes" in replayed.problem
