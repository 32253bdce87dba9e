"""The public names and types say what the values are, and no call is ignored in silence."""

import inspect
import typing

import pytest
from pydantic import BaseModel
from temporalio import activity

import countermand
from countermand import Outcome, Saga, UsageError, delegation
from countermand.testing import Behaviour
from tests.support.fleet import shown
from tests.support.steps import act, ask, do


@delegation
async def pair(saga: Saga) -> str:
    return repr(await saga.gather(do(saga, "a"), do(saga, "b")))


@delegation
async def asking(saga: Saga) -> None:
    await saga.ask("Well?")


@activity.defn
async def think(name: str) -> None:
    await act(name)


@delegation
async def slow_child(saga: Saga) -> None:
    await ask(saga, "below")


@delegation
async def busy(saga: Saga) -> None:
    await saga.gather(
        saga.step(think, "model", name="model", read_only=True, on_cancel="interrupt"),
        do(saga, "tool"),
        saga.delegate(slow_child, name="child", on_cancel="finish", adopt=True),
    )


def classes_in(annotation):
    if isinstance(annotation, type) and annotation.__module__.startswith("countermand."):
        yield annotation
    for each in filter(None, (typing.get_origin(annotation), *typing.get_args(annotation))):
        yield from classes_in(each) if each is not annotation else ()


def given_by(public):
    """The types of a record's fields, and those that a function or a class's methods return."""
    if isinstance(public, type) and issubclass(public, BaseModel):
        yield from (field.annotation for field in public.model_fields.values())
    for name, member in inspect.getmembers(public) if isinstance(public, type) else [("", public)]:
        if inspect.isfunction(member) and not name.startswith("_"):
            yield member.__annotations__.get("return")


def test_every_type_that_a_public_name_gives_is_public():
    public = [getattr(countermand, name) for name in countermand.__all__]
    given = {each for one in public for hint in given_by(one) for each in classes_in(hint)}
    assert countermand.Outcome in given
    assert {each for each in given if each not in public} == set()


@pytest.mark.filterwarnings("error")
def test_an_outcome_with_a_word_that_is_not_known_still_opens():
    stored = {"id": "a", "delegation": "b", "state": "new", "steps": [{"name": "c", "effect": "d"}]}
    assert Outcome.model_validate(stored).plain() == stored


async def test_gather_gives_a_list(fleet, book):
    assert (await (await fleet.start(pair)).outcome()).result == "['A', 'B']"


async def test_a_wait_for_the_outcome_can_time_out_and_the_run_goes_on(fleet):
    run = await fleet.start(asking)
    with pytest.raises(TimeoutError, match=f"{run.id} has not settled"):
        await run.outcome(timeout="50ms")
    with pytest.raises(UsageError, match="timeout: 'soon' is not a duration"):
        await run.outcome(timeout="soon")
    await shown(run, lambda outcome: outcome.questions)
    await run.answer("yes")
    assert (await run.outcome(timeout="1m")).state == "completed"


async def test_a_used_id_is_refused_with_any_other_option(fleet):
    client = await fleet.client()
    first = {"id": fleet.queue, "budget": "1.0", "deadline": "1m", "memo": {"order": 7}}
    await client.start(asking, **first)
    await client.start(asking, **first | {"budget": 1, "deadline": 60})
    await client.start(asking, id=fleet.queue)
    others = {"budget": "2", "deadline": "2m", "grace": 1, "supersede": "key", "principal": "ann"}
    for name, value in (others | {"labels": {"a": "b"}, "memo": {"order": 8}}).items():
        with pytest.raises(UsageError, match=f"already used with other options: {name};"):
            await client.start(asking, **first | {name: value})


async def test_a_start_from_another_language_can_be_repeated_from_python(fleet):
    client, options = await fleet.client(), {"deadline": "10m", "budget": {"usd": "1.50"}}
    await client.temporal.start_workflow(
        "asking", id=fleet.queue, task_queue=fleet.queue, memo={"countermand": options}
    )
    await client.start(asking, id=fleet.queue, deadline=600, budget=1.5)
    with pytest.raises(UsageError, match="other options: deadline, budget;"):
        await client.start(asking, id=fleet.queue, deadline=60, budget=15)


async def test_a_wind_down_of_a_run_that_settled_by_itself_is_refused(fleet, book):
    run = await fleet.start(pair)
    await run.outcome()
    with pytest.raises(UsageError, match=r"is not stranded: it has settled, as completed"):
        await run.wind_down()
    assert book.standing == {"a", "b"}


async def test_a_forecast_tells_what_is_interrupted_from_what_is_waited_for(fleet, agent, book):
    agent.behaviour = Behaviour(chunks=1, then="wait")
    book.hold("+model", "+tool")
    run = await fleet.start(busy)
    await book.reached("+model", "+tool")
    await shown(run, lambda outcome: outcome.artifacts)
    forecast = await run.forecast()
    assert (forecast.stop, forecast.wait_for) == (["model"], ["tool", "child", "child/below"])
    await run.cancel()
    await shown(run, lambda outcome: outcome.steps[0].effect == "none")
    assert agent.working and not agent.entries("cancel") and not book.log
