"""`undo` puts back what a settled run has left standing."""

import asyncio

import pytest

from countermand import UnknownRun, UsageError
from countermand.client.history import follow_ups
from tests.after_stop.script import asking, effects, started, stopped
from tests.support.fleet import eventually, shown
from tests.support.retention import expire


async def completed(fleet, *words, **options):
    run = await started(fleet, *words, **options)
    assert (await run.outcome()).state == "completed"
    return run


async def test_it_undoes_a_completed_run_latest_first_with_the_original_keys(fleet, book):
    run = await completed(fleet, "a", "task:b", "again", "child:c d", "calls:e,f", "tool:g")
    order = ["g", "call-2", "call", "child/d", "child/c", "b", "a"]
    assert (await run.forecast_undo()).undo == order and not any("-" in x for x in book.log)
    outcome = await run.undo(by="bob")
    assert [line[1] for line in book.log if line[0] == "-"] == list("gfedcba")
    assert all(book.undos[name].step_key == book.keys[f"+{name}"][0] for name in "acdefg")
    assert (outcome.state, outcome.clean, outcome.reason) == ("completed", True, None)
    assert {effects(outcome)[path] for path in order} == {"undone"} and outcome.result
    assert [str(each) for each in outcome.decisions] == ["all undone by bob"]
    assert ("undo-asked", "bob") in [(each.what, each.by) for each in (await run.audit()).lines]


async def test_it_undoes_part_and_then_more(fleet, book):
    run = await stopped(fleet, "a", "b", "child:c d wait")
    for names, standing in [(["child/c"], "abd"), (["a", "child"], "b"), (["a"], "b"), ([], "")]:
        outcome = await run.undo(*names)
        assert outcome.clean and outcome.state == "canceled" and book.standing == set(standing)
        assert (await run.show()) == outcome == await run.outcome()
    assert book.log[4:] == ["-c", "-d", "-a", "-b"]


async def test_temporals_ui_says_who_kept_and_who_undid(fleet, book):
    run, temporal = await stopped(fleet, "a", "wait"), (await fleet.client()).temporal
    await run.undo("a", by="bob")
    [follow_up] = await follow_ups.indexed(temporal, run.id)
    for id, said in [(run.id, "all kept by ann"), (follow_up, "a undone by bob")]:
        shown = await temporal.get_workflow_handle(id).query("__temporal_workflow_metadata")
        assert said in shown.current_details


async def test_it_names_what_cannot_be_undone(fleet, book):
    run = await completed(fleet, "a", "mail:b", "plain:c", "own:d", "read:e")
    [warning] = (await run.undo()).warnings
    assert warning.endswith("own/d (not adopted), c (no undo), b (irreversible)")
    assert book.standing == set("bcde")


async def test_several_at_once_undo_each_thing_once(fleet, book):
    run = await completed(fleet, "a", "b", "c")
    outcomes = await asyncio.gather(run.undo(), run.undo("b"), run.undo(), run.undo("a", "c"))
    assert sorted(book.log[3:]) == ["-a", "-b", "-c"] and outcomes[0].clean


async def test_it_is_durable_with_no_worker_up_and_no_caller_left(fleet, book):
    async with fleet.serving("tests.after_stop.script", "tests.support.steps"):
        run = await completed(fleet, "a")
    temporal, caller = (await fleet.client()).temporal, asyncio.create_task(run.undo())
    execution = (await (await fleet.handle(run)).describe()).run_id
    await eventually(lambda: follow_ups.after(temporal, run.id, execution))
    caller.cancel()
    await fleet.serve("tests.after_stop.script", "tests.support.steps")
    await shown(run, lambda outcome: effects(outcome) == {"a": "undone"})
    assert book.log == ["+a", "-a"]


async def test_one_that_fails_leaves_the_run_unclean_until_a_retry(fleet, book):
    run = await completed(fleet, "a", "b", "c")
    await run.undo("c")
    book.failing.add("-b")
    outcome = await run.undo("b")
    assert not outcome.clean and not outcome.children and effects(outcome)["b"] == "undo-failed"

    async def listed(**wanted):
        found = await (await fleet.client()).runs(**wanted)
        return [each.clean for each in found if each.id == run.id] == [False]

    await eventually(listed)
    await eventually(lambda: listed(needs_attention=True))
    with pytest.raises(UsageError, match="until it is clean; see to b"):
        await run.undo("a")
    book.failing.clear()
    assert (await run.retry()).clean and book.standing == {"a"}


async def test_a_follow_up_that_is_terminated_does_not_forget_what_it_undid(fleet, book):
    run = await completed(fleet, "a", "b")
    book.failing.add("-a")
    await run.undo()
    temporal = (await fleet.client()).temporal
    [id] = await follow_ups.indexed(temporal, run.id)
    await temporal.get_workflow_handle(id).terminate()
    book.failing.clear()
    assert effects(await run.retry()) == {"a": "undone", "b": "undone"}
    assert book.log == ["+a", "+b", "-b", "-a"]


async def test_what_it_refuses_it_leaves_as_it_is(fleet, book):
    client, open = await fleet.client(), await asking(await started(fleet, "a", "wait"))
    committed, done = (
        await completed(fleet, "b", "commit"),
        await completed(fleet, "child:c", "own:f"),
    )
    keyed, gone = await completed(fleet, "d", supersede="key"), await completed(fleet, "e")
    await expire(client.temporal, gone.id)
    for run, names, why in [
        (open, (), "while it is open"),
        (committed, (), "it has committed"),
        (done, ("child", "x"), "nothing called 'x'; it has started: child, own, child/c"),
        (client.run(f"{done.id}/child"), (), f"give this order to {done.id}"),
        (client.run(f"{done.id}/own"), (), f"give this order to {done.id}"),
        (keyed, (), "force it"),
    ]:
        with pytest.raises(UsageError, match=why):
            await run.undo(*names)
    with pytest.raises(UnknownRun, match="Temporal has no history"):
        await gone.undo()
    assert book.standing == set("abcdef")
    assert (await keyed.undo(force=True)).clean and "d" not in book.standing
