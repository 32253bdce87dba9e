"""The scenes that need the features of 0.3.0."""

import asyncio
import threading
from functools import partial
from importlib import import_module
from unittest.mock import patch

from temporalio import workflow

from countermand.addons.conversations.rules import Key
from countermand.addons.viewers.client import Viewer
from countermand.client.repairs import late_reports
from countermand.client.rpc import until_closed
from countermand.model import limits, names
from countermand.model.calls import Report
from countermand.model.messages import CancelRequest, Execution
from countermand.model.outcome import SETTLED
from countermand.saga import children
from countermand.testing import Turn
from countermand.worker.tasks import watches
from tests.support.fleet import effects, eventually, reset, shown
from tests.upgrades import delegations
from tests.upgrades import delegations_of_0_3 as programs
from tests.upgrades.recorder import is_guided
from tests.upgrades.scenes import SCENES, is_asking, scene


async def answer(run, value, about=""):
    await shown(run, lambda outcome: any(about in str(each) for each in outcome.questions))
    await run.answer(value)


@scene("renewed-canceled")
async def renewed(recorder):
    with patch.object(watches, "PACES", ((0.5, 100), (0.5, 300))):
        run = await recorder.guided(delegations.errand, "waits", id="renewed")
        await recorder.has(run.id, "activity_task_completed", 2)
        await recorder.cancel(run, "renewed")


@scene("effects-canceled", module=programs)
async def effect_functions(recorder):
    run = await recorder.client.start(programs.counter, id="effects")
    await shown(run, is_asking)
    await recorder.save("effect-asks-in-a-step", run.id)
    await run.answer({"answer": "yes", "arguments": {"amount": 60}})
    await answer(run, {"answer": "no", "note": "not today"}, "90")
    await shown(run, is_guided)
    await recorder.cancel(run, "effects")


@scene("unattended-canceled", module=programs)
async def steps_that_temporal_gives_up(recorder):
    run = await recorder.guided(programs.unattended, id="unattended", grace=1)
    await recorder.cancel(run, "unattended")


@scene("left-and-ended-follow-up")
async def steps_of_a_terminated_run_that_end_before_their_time(recorder):
    run = await recorder.client.start(delegations.in_flight, 3600, id="left-and-ended")
    await shown(run, lambda outcome: len(outcome.steps) == 3)
    await recorder.handle(run).terminate()
    delegations.lingering_may_end.set()
    await run.retry()
    await shown(run, lambda outcome: outcome.clean)
    await recorder.save("left-and-ended-follow-up", await recorder.follow_up_of(run))


@scene("abridged-canceled")
async def memo_too_large_for_the_listing(recorder):
    run = await recorder.guided(delegations.bulky, "x" * limits.MEMO_BYTES, id="abridged")
    await recorder.cancel(run, "abridged")


async def on_tour(recorder, id, last="waits", **options):
    run = await recorder.client.start(programs.tour, last, id=id, **options)
    await answer(run, "yes")
    await shown(run, is_guided)
    return run


@scene("undone-follow-up", module=programs)
async def keep_and_undo(recorder):
    run = await on_tour(recorder, "kept")
    await run.cancel(by="recorder", keep=["card", "leg"])
    await run.outcome()
    await recorder.save("kept", run.id)
    await run.undo("leg", by="recorder")
    await recorder.save("kept-undone-follow-up", await recorder.follow_up_of(run))

    run = await recorder.client.start(programs.tour, "quick", id="over-budget", budget="0.10")
    await run.outcome()
    await recorder.save("kept-on-budget", run.id)

    run = await on_tour(recorder, "undone", "slow")
    await run.outcome()
    undoing = asyncio.create_task(run.undo(by="recorder"))
    await shown(run, lambda outcome: effects(outcome)["last"] == "undoing")
    await recorder.save("undoing-follow-up", follow_up := await recorder.follow_up_of(run))
    delegations.undos_may_end.set()
    await undoing
    await recorder.save("undone-follow-up", follow_up)


@scene("resumed-again-completed", module=programs)
async def resumes(recorder):
    first = await on_tour(recorder, "to-resume")
    await first.cancel(by="recorder", keep=True)
    await first.outcome()
    await recorder.save("kept-all", first.id)
    second = await first.resume(id="resumed", by="recorder")
    await shown(second, is_guided)
    await recorder.save("resume-follow-up", await recorder.follow_up_of(first))
    await recorder.save("resumed", second.id)
    await second.cancel(by="recorder", keep=["card", "last"])
    await second.outcome()
    await recorder.save("resumed-canceled", second.id)
    third = await second.resume("quick", id="resumed-again")  # It has no use for `last`.
    await third.outcome()
    await recorder.save("resumed-again-completed", third.id)


@scene("turn-after-rewind", module=programs)
async def conversation(recorder):
    client, save = recorder.client, recorder.save
    queue = client.temporal.get_workflow_handle(Key(delegation="chat", name="chat").id)

    def say(id, text, **options):
        return client.start(programs.chat, text, id=id, conversation="chat", **options)

    await (await say("turn-first", "slow")).outcome()
    await save("turn-first", "turn-first")
    await save("conversation-idle", queue.id)
    await shown(working := await say("turn-working", "waits"), is_guided)
    waiting, unwanted = await say("turn-waiting", "waits"), await say("turn-unwanted", "quick")
    await recorder.has(waiting.id, "external_workflow_execution_signaled")
    await recorder.has(queue.id, "activity_task_scheduled")
    await save("turn-working", working.id)
    await save("turn-waiting", waiting.id)
    await save("conversation-waiting", queue.id)
    await recorder.cancel(unwanted, "turn-unwanted")
    await working.cancel(by="recorder")
    await shown(waiting, is_guided)
    await save("turn-canceled", working.id)

    await (await say("turn-keeping", "quick", when_busy="keep")).outcome()
    await save("turn-superseded", waiting.id)
    await save("turn-keeping", "turn-keeping")
    await shown(await say("turn-to-rewind", "waits"), is_guided)

    rewinding = asyncio.create_task(client.rewind("chat", to="turn-first", by="recorder"))
    await shown(client.run("turn-first"), lambda outcome: effects(outcome)["card"] == "undoing")
    await save("rewinding", rewind := await recorder.find(names.REWIND))
    delegations.undos_may_end.set()
    assert (await rewinding).clean
    await save("rewound", rewind)
    await save("turn-rewound", "turn-to-rewind")
    assert (await (await say("turn-after-rewind", "quick")).outcome()).result == "1 messages"
    for number, execution in enumerate(await recorder.executions(queue.id), 1):
        await save(f"conversation-{number}", queue.id, execution)
    await save("turn-after-rewind", "turn-after-rewind")


@scene("viewers-ended")
async def viewers(recorder):
    client, cancel = recorder.client, CancelRequest(by="recorder", door="ag-ui")

    async def viewed(id):
        run = await recorder.guided(delegations.errand, "waits", id=id)
        viewer, beside = Viewer(client, id, cancel, None), f"{names.VIEWERS}/{id}"
        await recorder.has(beside, "timer_started")
        return run, viewer, client.temporal.get_workflow_handle(beside)

    run, viewer, beside = await viewed("dropped")
    await recorder.save("viewers-attached", beside.id)
    viewer.drop(3600)
    await viewer.recorded(60)
    await recorder.save("viewers-dropped", beside.id)
    viewer = Viewer(client, run.id, cancel, None)
    await recorder.has(beside.id, "workflow_execution_signaled", 3)
    viewer.drop(0.5)
    await run.outcome()
    await until_closed(beside)
    await recorder.save("viewers-canceling", beside.id)
    await recorder.save("dropped", run.id)

    _, viewer, beside = await viewed("seen-to-its-end")
    viewer.end()
    await until_closed(beside)
    await recorder.save("viewers-ended", beside.id)


@scene("courier")
async def courier(recorder):
    """A worker starts one only if it reports in the moment after a reset."""
    temporal = recorder.client.temporal
    run = await recorder.guided(delegations.errand, "waits", id="reset-as-it-reports")
    execution = Execution(run=run.id, execution=(await recorder.handle(run).describe()).run_id)
    await reset(temporal, run.id)
    await late_reports.send_by_courier(temporal, execution, [Report(key="gone", unseen=True)])
    await until_closed(temporal.get_workflow_handle(id := await recorder.find(names.COURIER)))
    await recorder.save("courier", id)


@scene("orphaned-child-canceled")
async def child_terminated_after_its_last_notice(recorder):
    async def send_and_stay(self, notice):
        await send(self, notice)
        if workflow.info().workflow_id == child.id and notice.ledger is not None:
            has_sent.set()
            await workflow.wait_condition(lambda: False)

    send, has_sent = children.ParentLink.send, threading.Event()
    child = recorder.client.temporal.get_workflow_handle("orphaned-child/leg")
    with patch.object(children.ParentLink, "send", send_and_stay):
        run = await recorder.client.start(
            delegations.journey, ["card", "waits"], id="orphaned-child", grace=1
        )
        await eventually(has_sent.is_set)
        await child.terminate()
        await run.outcome()
    await recorder.save("orphaned-child-canceled", run.id)


async def framework_chat(framework, recorder):
    name, model = f"loop-chat-{framework.replace('_', '-')}", recorder.model
    desk = import_module(f"tests.upgrades.planners.chat_with_{framework}")
    model.turns = [
        Turn("Charging.", calls=[("charge", {"amount": 5, "card": name})]),
        *(Turn(calls=[(tool, {"amount": 7})]) for tool in ("haggle", "refund", "gated")),
        Turn(calls=[("order", {})]),
        Turn("It is all", hold=True),
    ]
    recorder.config["agents"]["shop"] = {"mcp": recorder.agent.url}  # Its one call is declined.
    async with recorder.serving(desk) as client:
        run = await client.start(desk.chat, "go", id=name, conversation=name)
        await shown(run, is_asking)
        await recorder.save(f"{name}-asking", run.id)
        await run.answer({"answer": "yes", "arguments": {"amount": 6}})
        await answer(run, "yes", "gated")
        await answer(run, "no", "order")
        await shown(run, lambda outcome: any("It is all" in a.text for a in outcome.artifacts))
        await run.cancel(by="recorder", keep=True)
        await run.outcome()
        await recorder.save(f"{name}-kept", run.id)

        model.turns[-1] = Turn("It is all done.")
        run = await run.resume(id=f"{name}-resumed")
        while (now := await shown(run, lambda o: o.questions or o.state in SETTLED)).questions:
            await run.answer("no" if "order" in now.questions[0].text else "yes")
        assert (await run.outcome()).result == "It is all done."
        await recorder.save(run.id, run.id)

        script = [Turn(calls=[("gated", {"amount": 8})]), Turn("Done again.")]
        model.choose = lambda _: script.pop(0)
        run = await client.start(desk.chat, "watch", id=f"{name}-next", conversation=name)
        await answer(run, "yes")
        assert (await run.outcome()).result == "Done again."
        await recorder.save(run.id, run.id)


for framework in ("pydantic_ai", "openai_agents", "langgraph"):
    SCENES[f"loop-chat-{framework.replace('_', '-')}-next"] = partial(framework_chat, framework)
