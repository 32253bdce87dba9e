"""Watching a run."""

import asyncio
import json

import pytest

from countermand import Saga, UsageError, delegation
from countermand.testing import Behaviour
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
