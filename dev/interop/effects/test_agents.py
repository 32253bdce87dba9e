"""Agents of frameworks that have no integration, each unchanged inside one step.

They are judged by the hotel's database and by the model's log.
"""

import json

import pytest

from countermand.testing import Turn
from tests.support.fleet import effects, eventually, shown

# Each way to run an agent. True where a cancel closes the model's connection, and False where a
# thread waits for the turn to end.
ROUTES = {
    "adk": {"run_async": True, "thread_pool": True, "run": False},
    "agno": {"arun": True, "arun_whole": True, "run": False, "run_in_a_thread": False},
    "crewai": dict.fromkeys(
        ("akickoff", "kickoff", "kickoff_async", "agent_alone", "time_limited", "async_task"), False
    ),
    "strands": {"invoke_async": True, "call": False, "background": True, "background_call": False},
}
EVERY = [(name, route) for name, routes in ROUTES.items() for route in routes]
FIRST = [(name, next(iter(routes))) for name, routes in ROUTES.items()]
DONE = Turn("Done.")


def by(*routes):
    return pytest.mark.parametrize(("framework", "route"), routes, indirect=["framework"])


def call(tool, city):
    return tool, {"city": city}


@pytest.fixture
def book(framework, route):
    """The async tool, wherever the framework takes one."""
    return "reserve" if framework.name == "agno" and route.startswith("run") else "book"


@pytest.fixture
def three_rooms(book):
    return Turn(calls=[call(book, "Lisbon"), call("reserve", "Porto"), call("rent", "Faro")])


def tools(outcome):
    return sorted(effect for name, effect in effects(outcome).items() if name != "agent")


@by(*EVERY)
async def test_each_call_is_recorded_and_one_that_raises_is_undone_before_the_model_hears(
    framework, route, model, hotel, book, three_rooms
):
    run = await framework.start(route, three_rooms, Turn(calls=[call(book, "Atlantis")]), DONE)
    outcome = await run.outcome()
    assert (outcome.error, outcome.result, outcome.clean) == (None, "Done.", True)
    assert hotel.rooms == ["Faro", "Lisbon", "Porto"]
    assert tools(outcome) == ["kept", "kept", "kept", "undone"]
    heard = next(e for e in model.entries("send") if "the reply was lost" in json.dumps(e.detail))
    assert hotel.times("-Atlantis")[0] < heard.time
    if (framework.name, route) in FIRST:
        assert outcome.spend.tokens == 300 + sum(turn.tokens for turn in model.turns)


@by(*EVERY)
async def test_a_cancel_between_tools_undoes_the_first_and_bars_the_next(
    framework, route, model, hotel, book, three_rooms
):
    thinking = Turn("Now Braga.", calls=[call(book, "Braga")], hold=True)
    run = await framework.start(route, three_rooms, thinking, DONE)
    await model.wait_for("chunk", 2)
    await eventually(lambda: len(hotel.rooms) == 3)
    await run.cancel()
    if closes := ROUTES[framework.name][route]:
        await model.wait_for("disconnected")
    await shown(run, lambda outcome: outcome.state != "working")
    model.release()
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, hotel.rooms) == ("canceled", True, [])
    assert "?Braga" not in hotel.log and tools(outcome).count("undone") == 3
    assert bool(model.entries("disconnected")) == closes


@by(*EVERY, ("adk", "run_async:plain"), ("crewai", "akickoff:plain"))
async def test_a_cancel_inside_a_tool_waits_for_it_and_then_undoes_it(
    framework, route, model, hotel, book
):
    route, _, plain = route.partition(":")
    hotel.hold("Braga")
    first = Turn(calls=[call("reserve" if plain else book, "Braga")])
    run = await framework.start(route, first, Turn(calls=[call("rent", "Faro")], hold=True), DONE)
    await hotel.reached("?Braga")
    await run.cancel()
    hotel.release(), model.release()
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, hotel.rooms) == ("canceled", True, [])
    assert hotel.log == ["?Braga", "+Braga", "-Braga"]


@by(*FIRST)
async def test_the_model_is_shown_the_same_tools_as_without_the_decorator(framework, route, model):
    for each in (route, "undecorated"):
        assert (await (await framework.start(each, DONE)).outcome()).result == "Done."
    decorated, plain = (entry.detail["tools"] for entry in model.entries("send"))
    assert decorated == plain
    takes = {each["function"]["name"]: each["function"]["parameters"] for each in decorated}
    assert list(takes["rent"]["properties"]) == ["city"] and "half" in json.dumps(takes["book"])


@by(("strands", "retrying"))
async def test_a_tool_that_its_framework_retries_is_undone_in_between(
    framework, route, model, hotel
):
    run = await framework.start(route, Turn(calls=[call("book", "Atlantis")]), DONE)
    assert (await run.outcome()).clean
    assert hotel.log == ["?Atlantis", "+Atlantis", "-Atlantis"] * 2


@pytest.mark.parametrize(
    ("framework", "route", "times", "stand"),
    [("crewai", "akickoff", 3, 0), ("crewai", "not_retrying", 1, 0), ("agno", "retrying", 2, 2)],
    indirect=["framework"],
)
async def test_an_agent_that_starts_again_by_itself_repeats_its_calls_and_each_is_listed(
    framework, route, times, stand, model, hotel
):
    """Agno gives the model's error as its answer, so its step completes."""
    turns = Turn(calls=[call("book", "Lisbon")]), Turn("refused", status=400)
    outcome = await (await framework.start(route, *turns)).outcome()
    assert hotel.log[: 2 * times] == ["?Lisbon", "+Lisbon"] * times and len(hotel.rooms) == stand
    assert tools(outcome) == ["kept" if stand else "undone"] * times
    assert "refused" in (outcome.result if stand else outcome.error)


@by(("adk", "timing_out"), ("crewai", "timing_out"), ("strands", "timing_out"))
async def test_a_plain_tool_that_outlasts_its_frameworks_time_out_is_undone_after_it(
    framework, route, model, hotel
):
    hotel.hold("Braga")
    run = await framework.start(route, Turn(calls=[call("reserve", "Braga")]), DONE)
    await hotel.reached("?Braga")
    await hotel.reached("timed out")
    hotel.release()
    outcome = await shown(run, lambda outcome: outcome.clean)
    assert hotel.log == ["?Braga", "timed out", "+Braga", "-Braga"] and tools(outcome) == ["undone"]


@by(("agno", "cached"))
async def test_a_call_that_its_frameworks_cache_answers_is_neither_made_nor_listed(
    framework, route, model, hotel
):
    turns = Turn(calls=[call("book", "Lisbon")]), DONE
    outcomes = [await (await framework.start(route, *turns)).outcome() for _ in range(2)]
    assert [tools(each) for each in outcomes] == [["kept"], []] and hotel.rooms == ["Lisbon"]


@by(("crewai", "task_in_a_thread"))
async def test_a_crew_that_waits_for_ever_for_its_cancelled_task_is_undone_and_not_clean(
    framework, route, model, hotel, three_rooms
):
    """The cancel ends the task's thread, which tells its crew only of an Exception."""
    thinking = Turn("Now Braga.", calls=[call("book", "Braga")], hold=True)
    run = await framework.start(route, three_rooms, thinking, DONE, grace=1)
    await model.wait_for("chunk", 2)
    await run.cancel()
    model.release()
    assert (await run.outcome()).clean is False
    await eventually(lambda: hotel.rooms == [])
    assert "?Braga" not in hotel.log


@by(*FIRST)
async def test_a_killed_workers_calls_are_undone_before_the_next_attempt(
    framework, route, model, hotel, three_rooms
):
    hotel.hold("Braga")
    turns = three_rooms, Turn(calls=[call("book", "Braga")]), DONE
    run = await framework.start(route, *turns, attempts=5, heartbeat_timeout=5)
    await hotel.reached("?Braga")
    await framework.kill()
    before = len(hotel.log)
    hotel.release()
    await framework.serve()
    outcome = await run.outcome()
    assert (outcome.result, outcome.clean) == ("Done.", True)
    assert sorted(hotel.log[before : before + 4]) == ["-Braga", "-Faro", "-Lisbon", "-Porto"]
    assert hotel.rooms == ["Braga", "Faro", "Lisbon", "Porto"] and tools(outcome).count("kept") == 4


@pytest.mark.rare
@pytest.mark.parametrize("tool", ["book", "reserve"])
@by(*FIRST, ("adk", "thread_pool"), ("crewai", "kickoff"), ("strands", "call"))
async def test_the_model_hears_of_an_edit_and_of_a_no(framework, route, model, hotel, tool):
    turns = [Turn(calls=[call(tool, city)]) for city in ("Paris", "Nice")]
    run = await framework.start(route, *turns, DONE)
    for city, answer in [("Paris", {"city": "Lille"}), ("Nice", "no")]:
        await shown(run, lambda now, city=city: city in str(now.questions) or now.settled)
        await run.answer(answer)
    assert (await run.outcome()).clean and hotel.rooms == ["Lille"]
    heard = json.dumps(model.entries("send")[-1].detail)
    assert "A person declined" in heard and "A person changed" in heard
