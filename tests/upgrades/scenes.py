"""Each scene brings some runs to the states that are worth recording.

0.2.0 can play these. A scene that needs more goes in the file of the first version that has it.
"""

import asyncio
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib import import_module

from countermand.client.rpc import until_closed
from countermand.model import limits, names
from countermand.testing import Behaviour, Turn
from tests.support.fleet import effects, eventually, reset, shown
from tests.upgrades import changed, delegations
from tests.upgrades.recorder import is_guided

WHEN = {
    "waits": Behaviour(then="wait"),
    "held": Behaviour(then="wait"),
    "defiant": Behaviour(then="wait", on_cancel="unsupported"),
    "asks": Behaviour(then="ask"),
    "large": Behaviour(chunks=2, chunk_size=80_000),
}
SCENES = {}
"""By the name of a recording that shows that the scene has been played."""


def scene(last, has_own_workers=False, module=delegations):
    def add(play):
        async def served(recorder):
            async with recorder.serving(module):
                await play(recorder)

        SCENES[last] = play if has_own_workers else served

    return add


def is_asking(outcome):
    return bool(outcome.questions)


@scene("sweep")
async def phases(recorder):
    start, save = recorder.start, recorder.save

    run = await start("working", "card", "waits", is_guided, supersede="key")
    await save("working", run.id)
    await save("child-completed", f"{run.id}/leg")
    newer = await start("newer", "card", "asks", is_asking, supersede="key")
    await save("superseded", run.id)
    await save("supersede", await recorder.find(names.SUPERSEDE))
    await save("agent-asks", newer.id)

    run = await start("approval", "card", "large", is_asking)
    await save("waiting-for-approval", run.id)
    await run.answer("yes")
    await run.outcome()
    await save("completed", run.id)

    run = await start("stopping", "card", "defiant", is_guided, grace="1h")
    await run.cancel(by="recorder")
    await shown(run, lambda outcome: outcome.children[-1].state == "canceling")
    await save("stopping", run.id)

    run = await start("undoing", "slow", "waits", is_guided)
    await run.cancel(by="recorder")
    await shown(run, lambda outcome: effects(outcome)["card"] == "undoing")
    await save("undoing", run.id)
    delegations.undos_may_end.set()
    await run.outcome()
    await save("canceled", run.id)

    run = await start("unclean", "stuck", "defiant", is_guided, grace=1)
    await run.cancel(by="recorder")
    await run.outcome()
    await run.retry("card")
    await save("unclean", run.id)
    await save("follow-up", await recorder.follow_up_of(run))

    run = await recorder.client.start(delegations.relay, 2, id="tree")
    await shown(run, lambda outcome: outcome.artifacts)
    await recorder.client.temporal.get_workflow_handle(run.id).signal(names.CANCEL)
    await run.outcome()
    await recorder.save_tree("canceled", run.id)

    run = await start("terminated", "card", "waits", is_guided)
    await recorder.client.temporal.get_workflow_handle(run.id).terminate()
    await eventually(recorder.client.sweep)
    await recorder.client.temporal.get_workflow_handle(await recorder.follow_up_of(run)).result()
    await save("terminated", run.id)
    await save("follow-up-of-terminated", await recorder.follow_up_of(run))
    await save("sweep", await recorder.find(names.SWEEP))


@scene("short-cut-canceled-leaf")
async def features(recorder):
    client = recorder.client
    guided = {
        "find-host": delegations.pinned,
        "withdrawn-question": delegations.impatient,
        "raw-calls": delegations.native,
    }
    for name, delegation in guided.items():
        run = await client.start(delegation, id=name, grace=1)
        await shown(run, is_guided)
        await recorder.cancel(run, name)

    run = await client.start(delegations.rounds, 2, id="continued", principal="ann")
    await shown(run, is_guided)
    await recorder.cancel(run, "continued")

    await client.check("journey")
    await recorder.save("catalog", names.catalog_id(client.task_queue))

    await client.run("withdrawn").cancel(by="recorder", before_start=True)
    await until_closed(client.temporal.get_workflow_handle("withdrawn"))
    await recorder.save("withdrawn", "withdrawn")

    run = await client.start(delegations.pinned, id="reset")
    first = (await shown(run, is_guided)).children[0].task_id
    await reset(client.temporal, run.id)
    await shown(run, lambda outcome: {c.task_id for c in outcome.children} - {None, first})
    await recorder.cancel(run, "reset")

    # Its id is such that those built on it are longer than 255 bytes.
    run = await recorder.start("long-" + "x" * 248, "stuck", "waits", is_guided)
    await recorder.cancel(run, "long-id")
    await run.retry("card")
    await recorder.save("long-id-follow-up", await recorder.follow_up_of(run))

    delegations.undos_may_end.clear()
    run = await client.start(delegations.stubborn_relay, 2, id="short-cut")
    await shown(run, lambda outcome: outcome.artifacts)
    await recorder.save_tree("short-cut-working", run.id)
    await run.cancel(by="recorder")
    await shown(client.run(f"{run.id}/relay/relay"), lambda o: effects(o)["card"] == "undoing")
    await recorder.save_tree("short-cut-undoing", run.id)
    delegations.undos_may_end.set()
    await run.outcome()
    await recorder.save_tree("short-cut-canceled", run.id)


@scene("unadopted-declared-canceled")
async def unadopted_children(recorder):
    async def start(id, ending):
        run = await recorder.client.start(delegations.holiday, ending, id=id)
        await shown(run, lambda outcome: outcome.artifacts)
        return run

    run = await start("unadopted", "waits")
    await recorder.save("unadopted-child-open", f"{run.id}/visit")
    await recorder.save("unadopted-parent-waiting", run.id)
    recorder.agent.release("held")
    await shown(run, is_guided)
    await recorder.save("unadopted-child-completed", f"{run.id}/visit")
    await recorder.cancel(run, "unadopted")

    run = await start("unadopted-failed", "fails")
    recorder.agent.release("held")
    await run.outcome()
    await recorder.save("unadopted-failed", run.id)

    run = await start("unadopted-declared", "declared")
    recorder.agent.release("held")
    await shown(run, is_guided)
    await recorder.cancel(run, "unadopted-declared")


@scene("outage-follow-up-retried")
async def undo_that_used_its_attempts(recorder):
    run = await recorder.guided(delegations.outage, id="outage")
    await recorder.cancel(run, "outage")
    follow_up = await recorder.follow_up_of(run)
    await recorder.has(follow_up, "workflow_task_completed", 2)
    await recorder.save("outage-follow-up", follow_up)
    await run.retry()
    await recorder.save("outage-follow-up-retried", follow_up)


@scene("waited-out-follow-up")
async def steps_in_flight_of_terminated_runs(recorder):
    async def terminated(id, seconds):
        run = await recorder.client.start(delegations.in_flight, seconds, id=id)
        await shown(run, lambda outcome: len(outcome.steps) == 3)
        await recorder.handle(run).terminate()
        await eventually(recorder.client.sweep)
        await recorder.has(follow_up := await recorder.follow_up_of(run), "timer_started")
        return follow_up

    await recorder.save("waiting-out-follow-up", await terminated("waiting-out", 3600))
    await recorder.save("waiting-out", "waiting-out")
    follow_up = await terminated("waited-out", 4)
    await until_closed(recorder.client.temporal.get_workflow_handle(follow_up))
    await recorder.save("waited-out-follow-up", follow_up)


@scene("supersede-third-holder")
async def superseded_and_unclean(recorder):
    start = partial(recorder.guided, delegations.stay, supersede="address")
    older = await start("stuck", id="older")
    await recorder.save("supersede-first-holder", holder := await recorder.find(names.SUPERSEDE))
    newer = await start("slow", id="newer-than-unclean")
    await recorder.has(
        follow_up := await recorder.follow_up_of(older), "workflow_task_completed", 2
    )
    await recorder.save("superseded-unclean", older.id)
    await recorder.save("superseded-unclean-follow-up", follow_up)
    await recorder.save("supersede-second-holder", holder)
    await recorder.save("superseding", newer.id)
    await older.retry(force=True)
    await recorder.save("superseded-unclean-follow-up-retried", follow_up)
    newest = await recorder.client.start(delegations.stay, "card", id="newest", supersede="address")
    await shown(newer, lambda outcome: effects(outcome)["card"] == "undoing")
    await recorder.save("supersede-changing-holder", holder)
    await recorder.save("superseding-waiting", newest.id)
    delegations.undos_may_end.set()
    await shown(newest, is_guided)
    await recorder.save("supersede-third-holder", holder)


@scene("failed-irreversible")
async def failures(recorder):
    failing = {
        "failed-after-commit": (delegations.committed, False),
        "failed-after-commit-held": (delegations.committed, True),
        "failed-irreversible": (delegations.sending, None),
    }
    for name, (delegation, input) in failing.items():
        await (await recorder.client.start(delegation, input, id=name)).outcome()
        await recorder.save(name, name)


@scene("between-attempts-canceled")
async def time_outs(recorder):
    run = await recorder.guided(delegations.overdue, id="timed-out", grace=1)
    await recorder.cancel(run, "timed-out")
    await recorder.has(follow_up := await recorder.follow_up_of(run), "workflow_task_completed", 2)
    await recorder.save("timed-out-follow-up", follow_up)
    delegations.threads_may_end.set()

    run = await recorder.client.start(delegations.between_attempts, id="between-attempts")

    async def has_failed():
        pending = (await recorder.handle(run).describe()).raw_description.pending_activities
        return any(each.attempt > 1 for each in pending)

    await eventually(has_failed)
    await asyncio.sleep(limits.ATTEMPT_SLACK + 1)
    await recorder.cancel(run, "between-attempts")


@scene("undo-message-run")
async def options(recorder):
    client = recorder.client
    await recorder.cancel(await recorder.guided(delegations.declaring, id="as-step"), "as-step")
    run = await recorder.guided(delegations.native, id="local-activity", grace=1)
    await recorder.cancel(run, "local-activity")
    run = await recorder.guided(delegations.bulky, "x" * 200_000, id="large-page")
    await recorder.cancel(run, "large-page")

    run = await recorder.guided(delegations.in_turns, id="limited")
    await recorder.save("limited", run.id)
    await run.cancel(by="recorder")
    delegations.lingering_may_end.set()
    await run.outcome()
    await recorder.save("limited-canceled", run.id)

    # Temporal's own client sets no search attributes.
    await client.temporal.start_workflow("stay", "card", id="bare", task_queue=client.task_queue)
    await shown(client.run("bare"), is_guided)
    await recorder.cancel(client.run("bare"), "bare-start")

    calls = [{"agent": "agent", "message": m, "name": m, "undo": "Undo"} for m in ("a", "waits")]
    run = await client.start("fanout", {"calls": calls}, id="fanout")
    await shown(run, lambda outcome: len(outcome.artifacts) == 2)
    await recorder.cancel(run, "fanout")

    run = await recorder.guided(delegations.recalled, id="undo-message")
    await recorder.cancel(run, "undo-message")
    await recorder.save("undo-message-run", await recorder.find("fanout"))


@scene("last-watcher", has_own_workers=True)
async def watcher_that_goes_last(recorder):
    recorder.config["agents"] = {"agent": {"forgetful": {}}}
    async with recorder.serving():
        run = await recorder.guided(delegations.errand, "work", id="last-watcher", grace="1h")
        await asyncio.sleep(3)  # By now the watcher reads so seldom that the stop will be first.
        await run.cancel(by="recorder")
        await run.outcome()
        await recorder.save("last-watcher", run.id)


@scene("reset-unclean-follow-up")
async def resets(recorder):
    temporal = recorder.client.temporal

    def is_a(kind):
        return lambda event: event.HasField(f"{kind}_event_attributes")

    run = await recorder.guided(delegations.stay, "card", id="reset-midway")
    await reset(temporal, run.id, is_a("activity_task_completed"))
    await shown(run, lambda outcome: len(outcome.artifacts) == 2)
    await recorder.cancel(run, "reset-midway")

    run = await recorder.client.start(delegations.in_flight, 3600, id="reset-in-flight")
    await shown(run, lambda outcome: len(outcome.steps) == 3)
    await recorder.handle(run).signal("begins a workflow task")
    await recorder.has(run.id, "workflow_task_completed", 3)
    await reset(temporal, run.id, is_a("workflow_execution_signaled"))
    await recorder.has(run.id, "activity_task_completed", 2)
    await recorder.save("reset-in-flight", run.id)

    run = await recorder.guided(delegations.stay, "stuck", id="reset-unclean")
    await run.cancel(by="recorder")
    await run.outcome()
    await reset(temporal, run.id, is_a("child_workflow_execution_started"))
    await run.outcome()
    await recorder.has(follow_up := await recorder.follow_up_of(run), "workflow_task_completed", 2)
    await recorder.save("reset-unclean", run.id)
    await recorder.save("reset-unclean-follow-up", follow_up)


@scene("bulk-cancel-completed")
async def bulk_cancel(recorder):
    client, labels = recorder.client, {"tenant": "acme"}
    run = await recorder.guided(delegations.stay, "card", id="in-bulk", labels=labels)
    await client.cancel_all(labels=labels, by="recorder", block=True, wait=True)
    await recorder.save("bulk-cancel", bulk := await recorder.find(names.BULK_CANCEL))
    await recorder.save("canceled-in-bulk", run.id)
    await (await client.start(delegations.stay, "card", id="blocked", labels=labels)).outcome()
    await recorder.save("blocked", "blocked")
    await client.cancel_all(principal="eve", by="recorder", block=True)
    await client.unblock(labels=labels)
    await recorder.has(blocks := names.blocks_id(client.task_queue), "workflow_task_completed")
    await recorder.save("blocks", blocks)
    await until_closed(client.temporal.get_workflow_handle(bulk))
    await recorder.save("bulk-cancel-completed", bulk)


@scene("stranded", has_own_workers=True)
async def stranded(recorder):
    async with recorder.serving() as client:
        quickly = {"task_queue": client.task_queue, "task_timeout": timedelta(seconds=1)}
        await client.temporal.start_workflow("stay", "card", id="stranded", **quickly)
        await shown(run := client.run("stranded"), is_guided)
    async with recorder.serving(changed):
        await run.cancel(by="recorder")
        stopper = await recorder.find(names.STOP_STRANDED)
        await until_closed(client.temporal.get_workflow_handle(stopper))
    async with recorder.serving():
        await recorder.save("stop-stranded", stopper)
        await run.outcome()
        await recorder.save("stranded", run.id)


@scene("webhook-completed")
async def webhook(recorder):
    # 0.2.0 has this scene recorded, and its gateway elsewhere.
    from countermand.gateway.app import Gateway, serving
    from tests.gateway import harness

    client, receiver = recorder.client, harness.Receiver()
    async with receiver.server, harness.client() as http:
        client.config.gateway.webhooks.append(receiver.server.url)
        async with serving(Gateway(client, [delegations.errand]), "127.0.0.1", 0) as url:
            caller = harness.Caller(http, f"{url}/a2a/agents/errand", {"A2A-Version": "1.0"})
            task = await caller.send("asks", wait=False, hook={"url": receiver.server.url})
        await receiver.post(1)
        await recorder.has(hook := await recorder.find(names.WEBHOOK), "activity_task_scheduled", 3)
        await recorder.save("webhook", hook)
        await recorder.save("over-a2a", task["id"])
        await client.run(task["id"]).answer("this one")
        await until_closed(client.temporal.get_workflow_handle(hook))
        await recorder.save("webhook-completed", hook)


async def model_loop(framework, recorder):
    name, city = f"loop-{framework.replace('_', '-')}", {"city": "Lisbon"}
    planner, model = import_module(f"tests.upgrades.planners.with_{framework}"), recorder.model
    model.turns = [
        Turn("Looking.", calls=[("search", city), ("book", city)]),
        Turn(calls=[("agent", {"message": "quick"}), ("excursion", {"input": "Sintra"})]),
        Turn("Writing to you.", calls=[("mail", {"text": "Booked"})], hold=True),
        Turn("All booked."),
    ]
    async with recorder.serving(planner) as client:
        run = await client.start(planner.plan, "Lisbon", id=name)
        await shown(run, lambda outcome: any(a.source == "model-3" for a in outcome.artifacts))
        await recorder.cancel(run, name)
        model.turns[2] = replace(model.turns[2], hold=False)
        run = await client.start(planner.plan, "Lisbon", id=f"{name}-completed")
        assert (await run.outcome()).result == "All booked."
        await recorder.save(run.id, run.id)


for framework in ("pydantic_ai", "openai_agents", "langgraph"):
    SCENES[f"loop-{framework.replace('_', '-')}-completed"] = partial(model_loop, framework)
