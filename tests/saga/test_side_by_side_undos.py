"""Which undos run at the same time, by the log of the undos themselves."""

from countermand import Saga, delegation
from countermand.model import limits
from tests.support.fleet import effects, shown
from tests.support.steps import do


async def leg(saga, name):
    await do(saga, f"{name}1")
    await do(saga, f"{name}2")


@delegation
async def two_legs(saga: Saga) -> None:
    await do(saga, "first")
    await saga.gather(saga.branch(leg, "a"), saga.branch(leg, "b"))
    await do(saga, "last")
    await saga.ask("Go on?")


async def cancelled(fleet, delegation, input=None):
    run = await fleet.start(delegation, input)
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    return run


async def undoing(run, count):
    def names(outcome):
        return {name for name, effect in effects(outcome).items() if effect == "undoing"}

    return names(await shown(run, lambda outcome: len(names(outcome)) >= count))


async def test_one_branch_is_undone_while_the_other_is_held_up(fleet, book):
    book.hold("-b2")
    run = await cancelled(fleet, two_legs)
    await book.reached("-a1", "-b2")
    assert not {"-b1", "-first"} & set(book.begun)
    book.release()
    assert (await run.outcome()).clean
    assert book.log[6:8] == ["-last", "-a2"] and book.log[-2:] == ["-b1", "-first"]


@delegation
async def seats(saga: Saga, count: int) -> None:
    await do(saga, "card")
    for number in range(count):
        await do(saga, f"seat{number}", independent=True)
    await saga.ask("Go on?")


async def test_independent_steps_are_undone_together_up_to_the_limit(fleet, book):
    count = limits.UNDOS + 3
    book.hold(*(f"-seat{number}" for number in range(count)))
    run = await cancelled(fleet, seats, count)
    latest = {f"seat{number}" for number in range(3, count)}
    await book.reached(*(f"-{name}" for name in latest))
    assert await undoing(run, limits.UNDOS) == latest
    book.release()
    assert (await run.outcome()).clean and not book.standing and book.log[-1] == "-card"


@delegation
async def limited(saga: Saga) -> None:
    await saga.gather(*(do(saga, name, independent=True) for name in "abcd"), limit=2)
    await saga.ask("Go on?")


async def test_a_gathers_limit_holds_for_its_undos(fleet, book):
    book.hold("-a", "-b", "-c", "-d")
    run = await cancelled(fleet, limited)
    assert await undoing(run, 2) == {"c", "d"}
    book.release()
    assert (await run.outcome()).clean


@delegation
async def careful(saga: Saga) -> None:
    await do(saga, "card", wait_for_clean=True, independent=True)
    await do(saga, "room", independent=True)
    await saga.ask("Go on?")


async def test_wait_for_clean_still_waits_for_an_independent_step(fleet, book):
    book.failing.add("-room")
    outcome = await (await cancelled(fleet, careful)).outcome()
    assert effects(outcome) == {"card": "undo-held", "room": "undo-failed"}
    assert "-card" not in book.begun


@delegation
async def committed(saga: Saga) -> None:
    await saga.gather(*(do(saga, name, independent=True) for name in ("card", "room")))
    await saga.commit()
    raise RuntimeError("no printer")


async def test_after_a_commit_undos_run_one_at_a_time(fleet, book):
    book.hold("-card", "-room")
    run = await fleet.start(committed)
    assert await undoing(run, 1) == {"room"}
    book.release()
    assert (await run.outcome()).clean
