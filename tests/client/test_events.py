"""Watching a run."""

import asyncio
import itertools
import json

import pytest
from temporalio.service import RPCError, RPCStatusCode

from countermand import Saga, Unavailable, UsageError, delegation
from countermand.client.rpc import describe
from countermand.testing import Behaviour
from tests.support.retention import expire
from tests.support.steps import ask, do


@delegation
async def part(saga: Saga, name: str) -> None:
    await ask(saga, name)
    saga.emit("note", name)


@delegation
async def story(saga: Saga) -> None:
    saga.progress("beginning")
    await do(saga, "a")
    await saga.gather(saga.delegate(part, "one", name="x"), saga.delegate(part, "two", name="y"))
    await ask(saga, "last")


def essence(event):
    return event.model_dump_json(exclude={"offset"})


def text_of(events, source):
    chunks = [e.chunk for e in events if e.source == source and e.chunk]
    return "".join(part.text for chunk in chunks for part in chunk.parts)


async def test_watchers_see_output_as_it_comes_and_leaving_harms_nothing(fleet, agent, book):
    agent.when = {"last": Behaviour(then="wait")}
    run = await fleet.start(story)

    async def until_output():
        async for event in run.events():
            if event.source == "last" and event.chunk:
                break

    async def everything():
        return [event async for event in run.events()]

    watchers = [asyncio.create_task(everything()) for _ in range(3)]
    await asyncio.gather(*(until_output() for _ in range(15)))
    assert agent.working and not agent.entries("cancel")
    await run.cancel()
    for events in await asyncio.gather(*watchers):
        states = [event.state for event in events if event.type in ("state", "outcome")]
        assert states == ["working", "canceling", "canceled", "canceled"]
        for source in ("x/one", "y/two", "last"):
            assert text_of(events, source) == "chunk 1\nchunk 2\nchunk 3\n"
        assert [event.text for event in events if event.type == "progress"] == ["beginning"]
        assert events[-1].outcome.clean


async def test_a_watch_resumes_after_any_event_with_nothing_lost_or_repeated(fleet, agent, book):
    run = await fleet.start(story)
    events = [event async for event in run.events()]
    for index, event in enumerate(events):
        rest = [essence(later) async for later in run.events(event.offset)]
        assert sorted(rest) == sorted(map(essence, events[index + 1 :]))
    with pytest.raises(UsageError, match="not an offset"):
        await anext(run.events("yesterday"))

    done = await fleet.cli("watch", run.id, "--json", "--offset", events[-3].offset)
    assert [json.loads(line)["type"] for line in done.out.splitlines()] == ["state", "outcome"]


@delegation
async def laps(saga: Saga, left: int) -> None:
    saga.progress(f"lap {left}")
    if left:
        await saga.continue_as_new(left - 1)


@delegation
async def season(saga: Saga, again: bool) -> None:
    if again:
        await saga.continue_as_new(False)
    await saga.delegate(laps, 0, name="short")
    await saga.delegate(laps, 2, name="long")
    await saga.ask("Go on?")


@pytest.mark.heavy
async def test_every_reader_goes_on_past_what_temporal_has_removed(fleet):
    await fleet.serve(season, laps)
    run, temporal = await fleet.start(season, True), (await fleet.client()).temporal

    async def until_question(offset=None):
        found = []
        async for event in run.events(offset):
            found.append(event)
            if event.type == "question":
                break
        return found

    def is_gone(event):
        return event.type == "progress" and (event.source, event.text) in (
            ("short", "lap 0"),
            ("long", "lap 2"),
        )

    before = await until_question()
    await expire(temporal, f"{run.id}/short")
    for id in (run.id, f"{run.id}/long"):
        await expire(temporal, id, (await describe(temporal, id)).raw_info.first_run_id)
    assert [e.text for e in await until_question() if e.type == "progress"] == ["lap 1", "lap 0"]
    for index, event in enumerate(before[:-1]):
        expected = [essence(later) for later in before[index + 1 :] if not is_gone(later)]
        assert sorted(map(essence, await until_question(event.offset))) == sorted(expected)
    assert [child.state for child in (await run.show()).children] == ["completed"] * 2
    assert (await run.forecast()).answer == "accepted"
    assert ("continued", "long") in [(each.what, each.source) for each in (await run.audit()).lines]
    await run.answer("yes")
    assert [event async for event in run.events(before[-1].offset)][-1].outcome.clean


@pytest.mark.parametrize("refusals", [1, 100])
async def test_a_watcher_rides_out_a_poll_that_temporal_takes_for_another_branchs(
    fleet, book, agent, monkeypatch, refusals
):
    async def refuse_later_pages(request, **options):
        if request.next_page_token and next(count) < refusals:
            why = "Current and request branch tokens, or current and request versioned transitions"
            raise RPCError(f"{why}, don't match.", RPCStatusCode.INVALID_ARGUMENT, b"")
        return await read(request, **options)

    async def watch():
        seen = []
        async for event in run.events():
            seen.append(essence(event))
            if event.source == "one" and event.chunk:
                agent.release()
        return seen

    agent.behaviour = Behaviour(then="wait")
    run, count = await fleet.start(part, "one"), itertools.count()
    service = (await fleet.client()).temporal.workflow_service
    read = service.get_workflow_execution_history
    monkeypatch.setattr(service, "get_workflow_execution_history", refuse_later_pages)
    if refusals == 1:
        assert await watch() == await watch() and next(count) > 1
    else:
        with pytest.raises(Unavailable, match="branch tokens"):
            await watch()
