"""Child delegations and branches."""

import asyncio

import pytest
from temporalio import workflow
from temporalio.client import WorkflowExecutionStatus
from temporalio.worker import Interceptor, WorkflowInboundInterceptor, WorkflowOutboundInterceptor

from countermand import ChildFailed, Saga, UsageError, delegation
from countermand.testing import Behaviour
from tests.support.fleet import effects, shown, stops
from tests.support.steps import ask, do, recall

pytestmark = pytest.mark.heavy


@delegation
async def leaf(saga: Saga, name: str) -> str:
    await do(saga, name)
    return (await saga.delegate("agent", f"{name}-task", name="task", undo=recall)).text


@delegation
async def region(saga: Saga, name: str) -> list[str]:
    return await saga.gather(*(saga.delegate(leaf, f"{name}{n}", name=f"n{n}") for n in (1, 2)))


@delegation
async def world(saga: Saga) -> str:
    await do(saga, "root")
    east = saga.delegate(region, "e", name="east")
    try:
        await saga.gather(east, saga.delegate(region, "w", name="west"))
    except ChildFailed as failure:
        return str(failure)
    return "whole"


async def test_the_reason_reaches_every_descendant_and_outcomes_nest(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    run = await fleet.start(world)
    await shown(run, lambda outcome: len(outcome.artifacts) == 4)
    await run.cancel("budget-cut", by="finance")
    outcome = await run.outcome()

    assert len(agent.entries("canceled")) == 4 and not agent.working
    for entry in agent.entries("cancel"):
        assert entry.detail["countermand"]["reason"] == {"code": "budget-cut", "by": "finance"}
    assert {undo.reason.by for undo in book.undos.values()} == {"finance"}
    assert len(book.undos) == 9 and book.log[-1] == "-root"
    assert outcome.clean and stops(outcome) == {"east": "confirmed", "west": "confirmed"}
    assert effects(outcome.children[1].children[0]) == {"w1": "undone"}
    assert [a.source for a in outcome.artifacts] == [
        f"{side}/n{n}/task" for side in ("east", "west") for n in (1, 2)
    ]
    grandchild = (await fleet.client()).run(f"{run.id}/east/n1")
    assert (await grandchild.outcome()).reason.by == "finance"
    status = (await (await fleet.handle(grandchild)).describe()).status
    assert status == WorkflowExecutionStatus.CANCELED


async def test_cancelling_one_child_is_a_failure_that_its_parent_can_catch(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    run = await fleet.start(world)
    await agent.wait_for("replied", 4)
    with pytest.raises(UsageError, match="east/n1"):
        await run.cancel(child="north")
    done = await fleet.cli("cancel", run.id, "--child", "east/n2", "--note", "no need", "--json")
    assert done.json == {"answer": "accepted"}
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean) == ("completed", True) and "no need" in outcome.result
    assert not agent.working and "-root" not in book.log
    assert book.undos["e2"].reason.code == "client-requested"
    assert book.undos["w1"].reason.code == "dependency-failed"


@delegation
async def sequence(saga: Saga, adopt: bool) -> None:
    await do(saga, "before")
    await saga.delegate(leaf, "child", adopt=adopt)
    await do(saga, "after")
    await saga.ask("Go on?")


@pytest.mark.parametrize("adopt", [False, True])
async def test_a_completed_child_is_undone_only_if_adopted(fleet, agent, book, adopt):
    run = await fleet.start(sequence, adopt)
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    outcome = await run.outcome()
    assert book.log[3:] == ["-after", *["-child-task", "-child"] * adopt, "-before"]
    assert outcome.clean and outcome.children[0].state == "completed"
    assert effects(outcome.children[0]) == {"child": "undone" if adopt else "kept"}
    if adopt:
        assert book.undos["child"].step_key == book.keys["+child"][0]
        assert book.undos["child-task"].result.text == "chunk 1\nchunk 2\nchunk 3\n"


@delegation
async def starter(saga: Saga) -> None:
    await saga.delegate(region, "r")


class CancelOnStart(Interceptor):
    """Records a cancel while the worker is still in the task that starts the child."""

    def __init__(self, cancel):
        self.cancel = cancel

    def workflow_interceptor_class(self, input):
        cancel = self.cancel

        class Outbound(WorkflowOutboundInterceptor):
            def start_child_workflow(self, input):
                if not workflow.unsafe.is_replaying():
                    with workflow.unsafe.sandbox_unrestricted():
                        cancel(input.id)
                return super().start_child_workflow(input)

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound):
                super().init(Outbound(outbound))

        return Inbound


async def test_a_cancel_while_a_child_is_starting_allows_no_forward_step(fleet, agent, book):
    run, loop, started = (await fleet.client()).run(fleet.queue), asyncio.get_running_loop(), []

    def cancel(child):
        started.append(child)
        asyncio.run_coroutine_threadsafe(run.cancel(), loop).result()

    await fleet.serve(starter, interceptors=[CancelOnStart(cancel)])
    await fleet.start("starter", id=run.id)
    outcome = await run.outcome()
    assert set(started) == {f"{run.id}/region"}
    assert book.begun == [] and agent.tasks == []
    assert (outcome.state, outcome.clean) == ("canceled", True)


@delegation
async def chain(saga: Saga, depth: int) -> str:
    if depth == 0:
        return (await ask(saga, "bottom")).text
    return await saga.delegate(chain, depth - 1, name="c")


async def test_a_cancel_goes_sixteen_deep(fleet, agent):
    agent.behaviour = Behaviour(then="wait")
    run = await fleet.start(chain, 16)
    await agent.wait_for("chunk", 3)
    await run.cancel()
    outcome = await run.outcome()
    assert outcome.clean and not agent.working
    assert outcome.artifacts[0].source == "c/" * 16 + "bottom"


@delegation
async def branching(saga: Saga) -> None:
    async def side(saga: Saga, name: str) -> str:
        await do(saga, name)
        saga.emit("note", name)
        return name

    assert await saga.branch(side, "left", name="left") == "left"
    await do(saga, "middle")
    await saga.branch(side, "right", name="right")


async def test_a_branch_passes_its_undos_to_its_parent(fleet, book):
    book.failing.add("+right")
    outcome = await (await fleet.start(branching)).outcome()
    assert book.log == ["+left", "+middle", "-right", "-middle", "-left"]
    assert [(c.name, c.kind, c.state) for c in outcome.children] == [
        ("left", "branch", "completed"),
        ("right", "branch", "failed"),
    ]
    assert [(a.source, a.text) for a in outcome.artifacts] == [("left", "left")]


async def test_an_unclean_grandchild_makes_the_root_unclean_until_it_stops(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    agent.when = {"w2": Behaviour(then="wait", on_cancel="keep-working")}
    run = await fleet.start(world, grace=3)
    await agent.wait_for("replied", 4)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, outcome.children[1].clean) == (False, False)
    agent.release()
    await shown(run, lambda outcome: outcome.clean)
    assert book.log.count("-w2-task") == 1 and not agent.working


@delegation
async def committed(saga: Saga) -> None:
    await saga.commit()
    await do(saga, "one")
    await do(saga, "two")


@delegation
async def above_committed(saga: Saga) -> None:
    await do(saga, "root")
    await saga.delegate(committed, adopt=True)


async def test_a_cancelled_parent_lets_a_committed_child_finish(fleet, book):
    book.hold("+one")
    run = await fleet.start(above_committed)
    await book.reached("+one")
    assert (await run.cancel(child="committed")).answer == "too-late"
    await run.cancel()
    await shown(run, lambda outcome: outcome.state == "canceling")
    book.release()
    outcome = await run.outcome()
    assert book.log == ["+root", "+one", "+two", "-root"]
    assert (outcome.state, stops(outcome)) == ("canceled", {"committed": "finished"})
