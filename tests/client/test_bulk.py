"""Labels, bulk cancels and blocks."""

import asyncio

import pytest

from countermand import ChildFailed, Saga, Unavailable, UsageError, delegation
from countermand.addons.bulk import workflow as bulk_cancel
from countermand.client import listing_lag
from countermand.model import names
from countermand.testing import Behaviour
from tests.support.fleet import eventually, shown, stops
from tests.support.steps import do

pytestmark = pytest.mark.heavy

ACME = {"tenant": "acme"}


@pytest.fixture(autouse=True)
def agent_waits(agent):
    agent.behaviour = Behaviour(then="wait")


@delegation
async def errand(saga: Saga, name: str) -> None:
    if name.startswith("committed"):
        await saga.commit()
    await do(saga, name)
    try:
        await saga.delegate("other" if name.startswith("other") else "agent", name, name="task")
    except ChildFailed:
        await do(saga, f"{name}-fallback")


@delegation
async def outer(saga: Saga, name: str) -> None:
    await saga.delegate(errand, name)


async def working(fleet, name, delegation=errand, **options):
    run = await fleet.start(delegation, name, id=f"{fleet.queue}-{name}", **options)
    await shown(run, lambda outcome: outcome.artifacts)
    return run


def by_name(runs, field):
    return {run["id"].split("-", 2)[2]: run[field] for run in runs}


async def test_a_tenants_runs_are_listed_foreseen_and_cancelled_and_no_other(fleet, agent, book):
    await fleet.serve(outer)
    labels = ("--label", "tenant=acme", "--label", "user=u7")
    await fleet.cli("start", "errand", "--input", '"flat"', "--id", f"{fleet.queue}-flat", *labels)
    deep = await working(fleet, "deep", outer, labels=ACME)
    await working(fleet, "committed", labels=ACME)
    await working(fleet, "spared", labels={"tenant": "globex"})
    client = await fleet.client()
    assert (await client.run(f"{deep.id}/errand").show()).labels == ACME

    async def listed(labels, count):
        runs = await client.runs(labels=labels, children=True)
        return len([run for run in runs if run.id.startswith(fleet.queue)]) == count

    await eventually(lambda: listed(ACME, 4))
    assert await listed(ACME | {"user": "u7"}, 1)

    done = await fleet.cli("cancel", "--label", "tenant=acme", "--dry-run", "--json")
    assert by_name(done.json["runs"], "undo") == {
        "flat": ["flat"],
        "deep": ["errand/deep"],
        "committed": [],
    }
    assert len(agent.working) == 4

    done = await fleet.cli("cancel", "--label", "tenant=acme", "--reason", "abuse", "--json")
    answers = {"flat": "accepted", "deep": "accepted", "committed": "too-late"}
    assert (done.code, [*done.json], by_name(done.json["runs"], "answer")) == (4, ["runs"], answers)
    for name in ("flat", "deep"):
        outcome = await client.run(f"{fleet.queue}-{name}").outcome()
        assert (outcome.clean, outcome.reason.code) == (True, "abuse")
    assert {task.message for task in agent.working} == book.standing == {"committed", "spared"}
    [line] = [line for line in (await deep.audit()).lines if line.what == "cancel"][:1]
    assert (line.door, line.text) == ("cli", "of all runs with tenant=acme")


@pytest.mark.parametrize("feed_fault", ["sound", "dead"])
async def test_a_wait_gives_each_end_and_the_worst_exit_code(fleet, agent, book):
    book.failing.add("-stuck")
    await working(fleet, "plain", principal="ann")
    await working(fleet, "stuck", principal="ann")
    await working(fleet, "spared", principal="bob")
    done = await fleet.cli(
        "cancel", "--principal", "ann", "--delegation", "errand", "--wait", "--json"
    )
    assert (done.code, done.json["clean"]) == (3, False) and "2 of 2 settled" in done.err
    assert by_name(done.json["runs"], "clean") == {"plain": True, "stuck": False}
    assert {run["state"] for run in done.json["runs"]} == {"canceled"}
    assert [task.message for task in agent.working] == ["spared"]


async def test_it_misses_no_run_and_outlives_its_caller_with_no_worker_up(fleet, agent, book):
    client = await fleet.client()
    odd = {"tenant": 'a\' OR "x"=\\ é%'}
    runs = [await client.start(errand, f"run-{n}", labels=odd) for n in range(5)]
    runs.append(client.run(f"{fleet.queue}-foreign"))
    await client.temporal.start_workflow(
        "errand",
        "foreign",
        id=runs[-1].id,
        task_queue=fleet.queue,
        memo={"countermand": {"labels": odd}},
    )
    caller = asyncio.create_task(client.cancel_all("abuse", labels=odd))

    async def is_recorded():
        query = f"TaskQueue = '{names.control_queue(fleet.queue)}'"
        return (await client.temporal.count_workflows(query)).count

    await eventually(is_recorded)
    caller.cancel()
    later = await client.start(errand, "later", labels=odd)
    await fleet.serve(errand)
    assert {(await run.outcome()).reason.code for run in runs} == {"abuse"}
    await shown(later, lambda outcome: outcome.artifacts)
    assert book.standing == {"later"} and [task.message for task in agent.working] == ["later"]


@pytest.mark.parametrize("feed_fault", ["dead"])
async def test_a_blocked_run_does_no_work_until_the_block_is_lifted(fleet, agent, book):
    await fleet.serve(errand)
    client = await fleet.client()
    assert (await client.cancel_all("abuse", labels=ACME, block=True)).runs == []
    for name in ("blocked", "committed"):
        outcome = await (await client.start(errand, name, labels=ACME | {"n": name})).outcome()
        assert (outcome.state, outcome.clean, outcome.reason.code) == ("canceled", True, "abuse")
    await working(fleet, "spared")
    assert book.begun == ["+spared"]

    done = await fleet.cli("unblock", "--label", "tenant=acne")
    assert done.code == 2 and "the blocks are: tenant=acme" in done.err
    assert (await fleet.cli("unblock", "--label", "tenant=acme")).code == 0
    await working(fleet, "again", labels=ACME)


async def test_by_agent_it_reaches_whole_trees_and_a_block_fails_sends(fleet, agent, book):
    fleet.config["agents"]["other"] = {"a2a": agent.url}
    await fleet.serve(outer)
    deep, _ = await working(fleet, "other", outer), await working(fleet, "spared")
    receipt = await (await fleet.client()).cancel_all(agent="other", block=True, wait=True)
    assert receipt.clean and [run.id for run in receipt.runs] == [deep.id]
    outcome = await (await fleet.start(errand, "other-2")).outcome()
    assert stops(outcome) == {"task": "not-started"} and "blocked" in outcome.children[0].detail
    assert {task.message: task.working for task in agent.tasks} == {"other": False, "spared": True}


async def test_a_selector_that_is_empty_or_misspelt_is_refused(fleet, agent, book, monkeypatch):
    monkeypatch.setattr("countermand.addons.bulk.selectors._SPELLING_SECONDS", 120)
    await working(fleet, "spared", labels=ACME)
    client = await fleet.client()

    async def refusal(**selector):
        with pytest.raises(UsageError) as refused:
            await client.cancel_all(**selector, block=True)
        return str(refused.value)

    complaints = {
        "give a label": {"labels": {}},
        "needs a value": {"labels": {"tenant": ""}},
        "did you mean 'tenant'": {"labels": {"tennant": "acme"}},
        "no delegation called 'erand'": {"delegation": "erand"},
        "no agent called 'agnet'": {"agent": "agnet"},
        "at least 1 character": {"principal": "", "labels": ACME},
    }
    said = await asyncio.gather(*(refusal(**each) for each in complaints.values()))
    assert [part for part, text in zip(complaints, said, strict=True) if part not in text] == []
    for arguments in ([], ["--label", "tenant"], ["an-id", "--label", "tenant=acme"]):
        assert (await fleet.cli("cancel", *arguments)).code == 2
    assert len(agent.working) == 1


@pytest.mark.parametrize("feed_fault", ["sound", "dead"])
async def test_a_wait_covers_a_run_that_is_listed_late(fleet, book, late_listing, monkeypatch):
    monkeypatch.setattr(bulk_cancel, "_PAUSES", (0,))  # As if the lag outlasted them all.
    book.failing.add("-young")
    late_listing.seconds = 3
    await working(fleet, "young", labels=ACME)
    receipt = await (await fleet.client()).cancel_all(labels=ACME, wait=True)
    assert (receipt.clean, by_name(map(dict, receipt.runs), "clean")) == (False, {"young": False})


async def test_with_no_worker_up_the_reply_has_a_run_that_is_listed_late(fleet, late_listing):
    client, late_listing.seconds = await fleet.client(), 3
    run = await client.start(errand, "young", labels=ACME)
    for dry_run in (True, False):
        receipt = await client.cancel_all(labels=ACME, dry_run=dry_run)
        assert [(each.id, each.answer) for each in receipt.runs] == [(run.id, "accepted")]


async def test_a_listing_that_never_catches_up_gives_no_reply(fleet, late_listing, monkeypatch):
    monkeypatch.setattr(listing_lag, "PATIENCE", 0.5)
    client, late_listing.seconds = await fleet.client(), 3600
    await client.start(errand, "young", labels=ACME)
    with pytest.raises(Unavailable, match="the cancel is recorded"):
        await client.cancel_all(labels=ACME)


async def test_by_agent_it_spares_a_task_that_began_after_it(fleet, agent, book, late_listing):
    book.hold("+later")
    before = await working(fleet, "before")
    later, client = await fleet.start(errand, "later"), await fleet.client()
    late_listing.seconds = 2
    cancelling = asyncio.create_task(client.cancel_all(agent="agent", wait=True))
    query = f"TaskQueue = '{names.control_queue(fleet.queue)}'"

    async def count(condition):
        both = f"{query} AND WorkflowType = '{names.BULK_CANCEL}' AND {condition}"
        return (await client.temporal.count_workflows(both)).count

    await eventually(lambda: count("ExecutionStatus = 'Running'"))
    book.release()
    assert [each.id for each in (await cancelling).runs] == [before.id]
    await eventually(lambda: count("ExecutionStatus = 'Completed'"))
    assert (await later.show()).state == "working"


async def test_no_run_slips_between_a_cancel_and_its_block(fleet, agent, book, monkeypatch):
    monkeypatch.setattr(
        "countermand.addons.bulk.worker._REFRESH", 3600
    )  # Each copy runs its full time.
    await fleet.serve(errand)
    client, runs = await fleet.client(), []
    blocking = asyncio.create_task(client.cancel_all("abuse", labels=ACME, block=True))
    while not blocking.done():
        runs.append(await client.start(errand, f"run-{len(runs)}", labels=ACME))
        await asyncio.wait([blocking], timeout=0.2)
    for run in runs:
        await shown(run, lambda outcome: outcome.clean)
    assert not agent.working and not book.standing
