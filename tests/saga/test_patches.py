"""A run that older code began gets each change from the point that it has come to."""

from datetime import timedelta

from temporalio import workflow

from countermand import Saga, delegation
from countermand.ops.replay import ReplayCheck
from tests.support.fleet import effects, shown
from tests.support.steps import act, do


@delegation
async def leg(saga: Saga, name: str) -> None:
    await do(saga, name)


@delegation
async def tour(saga: Saga) -> None:
    for name in ("before", "after"):
        await workflow.execute_activity(act, "raw", start_to_close_timeout=timedelta(minutes=1))
        await saga.delegate(leg, name)
        await saga.ask("Go on?", name=name)


async def test_a_run_that_has_passed_a_changed_point_gets_the_change_later(
    fleet, book, monkeypatch
):
    with monkeypatch.context() as older:
        older.setattr(workflow, "patched", lambda id: False)
        async with fleet.serving(tour):
            await shown(run := await fleet.start(tour), lambda outcome: outcome.questions)
    await fleet.serve(tour)
    await run.answer("yes")
    await shown(run, lambda outcome: [q.name for q in outcome.questions] == ["after"])
    await run.cancel()
    assert effects(await run.outcome()) == {"act": "kept"}
    assert book.standing == {"raw", "before"}
    check = ReplayCheck([tour], (await fleet.client()).config, "default")
    assert (await check.check(await (await fleet.handle(run)).fetch_history())).problem is None
