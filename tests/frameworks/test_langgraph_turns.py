"""A model's turn in a graph has time, a few tries, and nothing that a cancel could not stop."""

import asyncio
import contextlib

import pytest
from langchain.agents import create_agent
from pydantic import BaseModel

from countermand.testing import Turn
from tests.frameworks.graphs import chain, chat, finish, hotel, start

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("model", "book")]


class Trip(BaseModel):
    city: str


async def test_a_turn_may_take_ten_minutes(fleet, model):
    model.turns = [Turn("Thinking", hold=True)]
    run = await start(fleet, create_agent(chat()))
    await model.wait_for("send")
    pending = (await (await fleet.handle(run)).describe()).raw_description.pending_activities
    assert pending[0].activity_options.start_to_close_timeout.seconds >= 600
    model.release()
    assert (await run.outcome()).result == "Thinking"


@pytest.mark.parametrize(
    ("turn", "options", "requests"),
    [
        (Turn("server_error", status=500), {}, 4),
        (Turn("insufficient_quota", status=429), {}, 1),
        (Turn('{"city": "Ro', cut=True), {"response_format": Trip}, 1),
        (Turn(calls=[("hotel", {"city": "Ro"})], cut=True), {}, 1),
    ],
    ids=["outage", "quota", "cut-answer", "cut-call"],
)
async def test_a_turn_is_tried_again_only_if_that_could_help(
    fleet, model, book, turn, options, requests
):
    model.turns = [turn, Turn("Done.")]
    outcome = await finish(fleet, create_agent(chat(), [hotel], **options))
    assert (outcome.state, outcome.clean, book.log) == ("failed", True, [])
    assert len(model.entries("send")) == requests


async def test_a_large_image_does_not_break_a_budget(fleet, model):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 300_000}}

    def look(state):
        return {"messages": [chat().invoke([("user", [image])])]}

    model.turns = [Turn("A cat. " * 20, pace=0.03)]
    assert (await finish(fleet, chain(look), budget={"tokens": 10_000})).state == "completed"


@pytest.mark.parametrize(
    ("settings", "tools", "words"),
    [
        ({"model_kwargs": {"background": True}}, [], "background"),
        ({"extra_body": {"background": True}}, [], "background"),
        ({}, [{"type": "mcp", "server_label": "shop", "require_approval": "never"}], "mcp_tools"),
    ],
)
async def test_what_would_go_on_at_the_provider_is_not_sent(fleet, model, settings, tools, words):
    outcome = await finish(fleet, create_agent(chat(use_responses_api=True, **settings), tools))
    assert words in outcome.error and outcome.clean and not model.entries("send")


async def test_a_stream_is_closed_even_if_its_client_swallows_the_cancel(fleet, model):
    async def think(state):
        stream = aiter(chat().astream("go"))
        while True:
            turn = asyncio.ensure_future(anext(stream))
            with contextlib.suppress(asyncio.CancelledError):  # As `wait_for` may in Python 3.11.
                await asyncio.shield(turn)
            await asyncio.wait([turn])
            turn.result()

    model.turns = [Turn("word " * 5000, pace=0.02)]
    run = await start(fleet, chain(think), {"think": "read_only"})
    await model.wait_for("chunk", 3)
    await run.cancel()
    await model.wait_for("disconnected", timeout=15)
    assert (await run.outcome()).clean
