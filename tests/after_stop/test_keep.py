"""A cancel may keep what has completed. It still stops all, and undoes what it cut short."""

import pytest

from countermand import UsageError
from countermand.testing import Behaviour
from tests.after_stop.script import asking, effects, started, stopped, thrifty
from tests.support.fleet import eventually, shown


@pytest.mark.parametrize(
    ("keep", "standing"),
    [
        (True, {"a", "b", "c", "d", "e", "f", "g"}),
        (["a"], {"a"}),
        (["child", "call-2"], {"b", "c", "e"}),
        (["child/c", "loop"], {"c", "d", "e"}),
        (["own/g"], {"g"}),
        (["own"], {"f", "g"}),
    ],
)
async def test_the_named_work_stands_and_the_rest_is_undone(fleet, book, keep, standing):
    run = await stopped(fleet, "a", "child:b c", "calls:d,e", "own:f g wait", keep=keep)
    outcome = await run.outcome()
    assert book.standing == standing
    kept = [path for path, effect in effects(outcome).items() if effect == "kept"]
    assert len(kept) == len(standing) + 1  # The step around the calls has no undo.
    [decision] = outcome.decisions
    assert (decision.verb, decision.by, decision.names) == (
        "keep",
        "ann",
        (keep is not True and keep) or [],
    )


async def test_what_the_cancel_cut_short_is_undone_though_all_is_kept(fleet, book, agent):
    agent.behaviour = Behaviour(then="wait")
    book.hold("+slow")
    run = await started(fleet, "both:task:long|slow")
    await book.reached("+slow")
    await eventually(lambda: agent.working)
    assert (await run.forecast(keep=True)).keep == ["right/slow"]
    await run.cancel(keep=True)
    await eventually(lambda: not agent.working)
    book.release()
    outcome = await run.outcome()
    assert outcome.clean and effects(outcome) == {"left/long": "undone", "right/slow": "kept"}
    assert book.log == ["+slow", "-long"]


async def test_a_name_that_has_not_started_cancels_nothing(fleet, book):
    run = await asking(await started(fleet, "a", "wait", "b"))
    with pytest.raises(UsageError, match="started nothing called 'b'; it has started: a"):
        await run.cancel(keep=["a", "b"])
    with pytest.raises(UsageError, match="each name must be text"):
        await run.cancel(keep=[1])
    await run.answer("yes")
    assert (await run.outcome()).state == "completed"


@pytest.mark.parametrize("first", [True, False])
async def test_the_first_cancels_choice_wins(fleet, book, first):
    async with fleet.serving("tests.after_stop.script", "tests.support.steps"):
        run = await asking(await started(fleet, "a", "child:b wait"))
    await run.cancel(keep=first)
    await run.cancel(keep=not first)
    await fleet.serve("tests.after_stop.script", "tests.support.steps")
    assert (await run.outcome()).clean and book.standing == ({"a", "b"} if first else set())


@pytest.mark.parametrize(("reason", "standing"), [("thrift", {"a", "b"}), ("other", set())])
async def test_keep_on_keeps_a_whole_tree_for_its_reasons_alone(
    fleet, book, agent, reason, standing
):
    agent.behaviour = Behaviour(then="wait")
    run = await started(fleet, "a", "child:b task:long", delegation=thrifty)
    await eventually(lambda: agent.working)
    await run.cancel(reason)
    assert (await run.outcome()).clean and book.standing == standing and "-long" in book.log


async def test_a_cancel_of_one_child_can_keep_part_of_it(fleet, book):
    run = await asking(await started(fleet, "a", "child:b c wait"))
    with pytest.raises(UsageError, match="a is not part of child"):
        await run.cancel(child="child", keep=["a"])
    await run.cancel(child="child", keep=["child/b"])
    assert (await run.outcome()).clean and book.standing == {"b"}


async def test_a_run_that_is_terminated_after_the_cancel_still_keeps(fleet, book):
    async with fleet.serving("tests.after_stop.script", "tests.support.steps"):
        run = await asking(await started(fleet, "a", "b", "wait"))
    await run.cancel(keep=["b"])
    await (await fleet.handle(run)).terminate()
    await fleet.serve("tests.after_stop.script", "tests.support.steps")
    await run.wind_down()
    await shown(run, lambda outcome: outcome.clean)
    assert book.standing == {"b"}


@pytest.mark.heavy
async def test_a_bulk_cancel_can_keep_all(fleet, book, agent):
    agent.behaviour = Behaviour(then="wait")
    await started(fleet, "a", "child:b task:long", labels={"shop": fleet.queue})
    await eventually(lambda: agent.working)
    client = await fleet.client()
    assert (await client.cancel_all(labels={"shop": fleet.queue}, keep=True, wait=True)).clean
    assert book.standing == {"a", "b"} and not agent.working
