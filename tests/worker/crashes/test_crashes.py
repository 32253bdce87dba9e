"""A worker or a child that is cut off at the worst moment."""

import asyncio

import pytest
from temporalio import workflow
from temporalio.worker import Interceptor, WorkflowInboundInterceptor, WorkflowOutboundInterceptor

from activities.trip import Order
from countermand import ChildFailed, Saga, delegation
from countermand.testing import Behaviour
from dev.demos.bank import Fault
from tests.support.fleet import effects, eventually, shown
from tests.support.steps import ask, do

ORDER = Order(email="a@example.com", flight="out", stay="two nights", price=120)


@pytest.mark.heavy
async def test_workers_killed_after_the_charge_and_after_the_refund_make_one_of_each(fleet, bank):
    async def die_once_the_bank_has_done(kind, worker):
        await eventually(lambda: kind in [done for done, _ in bank.log])
        worker.kill()
        await worker.wait()
        del bank.faults[kind]

    bank.faults = {kind: Fault(wait_after=asyncio.Event()) for kind in ("hold", "void")}
    first = await fleet.spawn("tests.worker.crashes.delegations")
    run = await fleet.start("payment", ORDER)
    await die_once_the_bank_has_done("hold", first)

    second = await fleet.spawn("tests.worker.crashes.delegations")
    await shown(run, lambda outcome: outcome.questions)
    assert (await run.cancel("first")).answer == "accepted"
    await die_once_the_bank_has_done("void", second)
    for number in range(5):
        assert (await run.cancel(f"repeat-{number}")).answer == "already-canceling"

    await fleet.spawn("tests.worker.crashes.delegations")
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, outcome.reason.code) == ("canceled", True, "first")
    assert effects(outcome) == {"authorize_card": "undone"}
    [key] = {key for _, key in bank.requests}
    assert bank.requests.count(("hold", key)) > 1 and bank.requests.count(("void", key)) > 1
    assert bank.log == [("hold", key), ("void", key)]
    assert bank.balance == 0


@pytest.mark.heavy
async def test_a_local_activity_whose_worker_dies_before_the_cancel_is_undone(fleet, bank):
    bank.faults = {"hold": Fault(wait_after=asyncio.Event())}
    first = await fleet.spawn("tests.worker.crashes.delegations")
    run = await fleet.start("local_payment", ORDER)
    await eventually(lambda: bank.log)
    first.kill()
    await first.wait()
    del bank.faults["hold"]
    await run.cancel()

    await fleet.spawn("tests.worker.crashes.delegations")
    outcome = await run.outcome()
    assert [done for done, _ in bank.log] == ["hold", "void"]
    assert outcome.clean and effects(outcome) == {"card": "undone"}


@delegation
async def booker(saga: Saga) -> None:
    await do(saga, "seat")


@delegation
async def planner(saga: Saga) -> str:
    try:
        await saga.delegate(booker, name="booker")
    except ChildFailed:
        return "without it"
    return "with it"


async def test_a_child_terminated_after_its_last_word_is_not_taken_at_that_word(fleet, book):
    spoken = []

    class Outbound(WorkflowOutboundInterceptor):
        async def signal_external_workflow(self, input):
            await super().signal_external_workflow(input)
            spoken.append(input)
            await workflow.wait_condition(lambda: False)

    class Inbound(WorkflowInboundInterceptor):
        def init(self, outbound):
            super().init(Outbound(outbound))

    class StallsTheChild(Interceptor):
        def workflow_interceptor_class(self, input):
            return Inbound

    await fleet.serve(planner, interceptors=[StallsTheChild()])
    run = await fleet.start(planner)
    await eventually(lambda: spoken)
    await (await fleet.client()).temporal.get_workflow_handle(f"{run.id}/booker").terminate()

    assert (await run.outcome()).result == "without it"
    outcome = await shown(run, lambda outcome: outcome.clean)
    assert effects(outcome.children[0]) == {"seat": "undone"}
    assert book.log == ["+seat", "-seat"]


@delegation
async def listener(saga: Saga) -> None:
    await ask(saga, "story")


async def test_output_between_a_termination_and_its_sweep_leaves_no_gap(fleet, agent):
    agent.behaviour = Behaviour(then="run", pace=0.1, on_cancel="stop-slowly")
    run = await fleet.start(listener)
    await shown(run, lambda outcome: outcome.artifacts)
    await (await fleet.handle(run)).terminate()
    # These find the run closed, and no follow-up yet.
    await agent.wait_for("chunk", len(agent.entries("chunk")) + 6)
    await run.retry()

    outcome = await shown(run, lambda outcome: outcome.clean)
    assert [artifact.text for artifact in outcome.artifacts] == [agent.task().output]
