"""A sound delegation can be resumed at every point, and the explorer names where another cannot."""

from collections import Counter
from functools import partial

import pytest
from temporalio import activity, workflow

from countermand import Reply, Saga, Undo, delegation, effect, step_key
from countermand.model.outcome import walk
from countermand.testing import BrokenPoint, explore

pytestmark = pytest.mark.heavy

booked: dict[str, str] = {}
done = Counter()


@activity.defn
async def book(what: str) -> str:
    booked[step_key()] = what
    done[what] += 1
    return what


@activity.defn
async def unbook(undo: Undo[str, str]) -> None:
    booked.pop(undo.step_key, None)


@activity.defn
async def pretend(undo: Undo[str, str]) -> None:
    pass


@activity.defn
async def unreserve(undo: Undo[dict, str]) -> None:
    booked.pop(undo.step_key, None)


@activity.defn
async def call_off(undo: Undo[str, Reply]) -> None:
    done["called off"] += 1


@effect(undo=unreserve)
async def reserve(what: str) -> str:
    return await book(what)


@activity.defn
async def concierge() -> str:
    return await reserve("table")


@activity.defn
async def draw() -> str:
    return step_key()


@delegation
async def stay(saga: Saga) -> str:
    return await saga.step(book, "room", name="room", undo=unbook)


@delegation
async def holiday(saga: Saga) -> list:
    seat = await saga.step(book, "seat", name="seat", undo=unbook)
    await saga.approve("Go on?")
    table = await saga.step(concierge, on_cancel="interrupt")
    await saga.delegate("agent", "plan a tour", name="tour", undo=call_off)
    return [seat, table, await saga.delegate(stay, name="stay")]


@delegation
async def unsound(saga: Saga, how: str) -> None:
    match how:
        case "idle undo":
            await saga.step(book, "seat", name="seat", undo=pretend)
        case "random":
            await saga.step(book, str(workflow.uuid4()), name="letter", irreversible=True)
        case "drawn in a step":
            await saga.step(book, await saga.step(draw), name="letter", irreversible=True)
        case "needs its first id":
            await saga.step(book, "seat", name="seat", undo=unbook)
            if workflow.info().workflow_id.endswith("resumed"):
                raise ValueError("no such order")
    await saga.approve("Go on?")


@pytest.fixture
def probe(temporal, agent, tmp_path):
    config = {"agents": {"agent": {"a2a": agent.url}}, "store": {"folder": str(tmp_path)}}
    given = {"reset": lambda: (booked.clear(), done.clear()), "config": config}
    return partial(explore, temporal=temporal, resume=True, **given)


@pytest.fixture
def one_of_each(agent):
    tasks = [0]

    def check(outcome):
        assert outcome.result == ["seat", "table", "room"]
        assert sorted(booked.values()) == ["room", "seat", "table"] and not agent.working
        tasks.append(len(agent.tasks))
        assert tasks[-1] - tasks[-2] - done["called off"] == 1

    return check


@pytest.mark.parametrize("where", ["step concierge", "send tour", "child stay"])
async def test_a_sound_delegation_goes_on_from_the_middle_of_its_work(probe, one_of_each, where):
    found = await probe(holiday, check=one_of_each, only=f"resume during {where}")
    [outcome] = found.outcomes.values()
    assert outcome.resumed_from and found.unclean == []
    assert done["seat"] == done["table"] == 1


@pytest.mark.rare
@pytest.mark.timeout(600)
async def test_it_ends_as_if_undisturbed_wherever_it_is_resumed(probe, one_of_each):
    deeds = []

    def check(outcome):
        one_of_each(outcome)
        deeds.append(done.copy())

    found = await probe(holiday, check=check)
    at = dict(zip(found.outcomes, deeds, strict=True))
    sites = "step seat", "step concierge", "effect reserve", "send tour", "step stay/room"
    assert {point.split(" ", 2)[-1] for point in at} == {
        *("undisturbed", "question approval", "child stay", *sites)
    }
    assert len(at) == 20 and found.missed == found.unclean == []
    assert [point for point, each in found.outcomes.items() if not each.resumed_from] == [
        "undisturbed"
    ]
    assert (at["resume during step seat"]["seat"], at["resume after step seat"]["seat"]) == (2, 1)
    assert all(item.reused for _, item in walk(found.outcomes["resume after child stay"]))


async def test_an_undo_that_does_not_undo_is_caught_at_its_first_point(probe):
    with pytest.raises(BrokenPoint, match=r"(?s)returned False.*>>> the run is resumed") as caught:
        await probe(unsound, "idle undo", check=lambda _: len(booked) == 1)
    assert caught.value.point == "resume during step seat"


async def test_something_irreversible_with_a_random_argument_is_caught_whatever_the_check(probe):
    point = "resume during question approval"
    with pytest.raises(BrokenPoint, match="letter is irreversible, and the resumed run did it"):
        await probe(unsound, "random", only=point, check=lambda _: True)
    assert len(booked) == 2
    await probe(unsound, "drawn in a step", only=point, check=lambda _: len(booked) == 1)


@pytest.mark.rare
async def test_a_resumed_run_must_complete(probe):
    with pytest.raises(BrokenPoint, match=r"when it is resumed, but it failed: .*no such order"):
        await probe(
            unsound, "needs its first id", only="resume after step seat", check=lambda _: True
        )
