"""A child delegation that completes and loses is undone."""

import pytest

from countermand import Saga, delegation
from tests.support.fleet import effects, shown
from tests.support.steps import do


@delegation
async def booking(saga: Saga, name: str) -> str:
    await do(saga, name)
    return name


@delegation
async def agency(saga: Saga, name: str) -> str:
    return await saga.delegate(booking, name)


@delegation
async def contest(saga: Saga, how: str) -> list[str]:
    child = agency if how == "nested" else booking
    members = [saga.delegate(child, name, name=name) for name in "abcd"]
    if how == "quorum":
        return list(await saga.quorum(2, *members))
    return [await saga.race(*members)]


@pytest.mark.parametrize("how", ["race", "quorum", "nested"])
async def test_of_children_that_finish_together_only_the_winners_bookings_stand(fleet, book, how):
    book.hold(*(lines := [f"+{name}" for name in "abcd"]))
    run = await fleet.start(contest, how)
    await book.reached(*lines)
    book.release()
    outcome = await run.outcome()
    assert outcome.clean and book.standing == set(outcome.result)


@delegation
async def slow_rival(saga: Saga) -> None:
    async def rival(saga: Saga) -> None:
        await saga.delegate(agency, "early")
        await saga.ask("Still there?")

    async def winner(saga: Saga) -> None:
        await saga.ask("Win?", name="win")
        await saga.delegate(booking, "winner", adopt=False)

    await saga.race(saga.branch(rival), saga.branch(winner))
    await saga.ask("Go on?", name="last")


async def test_a_losers_earlier_child_is_undone_and_the_winners_is_like_any_other(fleet, book):
    run = await fleet.start(slow_rival)
    await shown(run, lambda outcome: len(outcome.questions) == 2)
    await run.answer("yes", to="winner/win")
    await shown(run, lambda outcome: [q.name for q in outcome.questions] == ["last"])
    assert book.log == ["+early", "+winner", "-early"]
    await run.cancel()
    outcome = await run.outcome()
    assert outcome.clean and book.standing == {"winner"}
    assert effects(outcome.children[1].children[0]) == {"winner": "kept"}
