"""What the agent of each framework can do, and the delegation that runs it as one step."""

import asyncio
import os
import sqlite3
import time
from contextlib import closing, contextmanager
from typing import Literal

from temporalio import activity
from temporalio.common import RetryPolicy

from countermand import Saga, Undo, delegation, effect, step_key

Board = Literal["none", "half", "full"]
_routes = {}


def sql(statement, *values):
    with closing(sqlite3.connect(os.environ["HOTEL"], timeout=60)) as database, database:
        return database.execute(statement, values).fetchall()


def write(line):
    sql("INSERT INTO log VALUES (?, ?)", line, time.time())


def _is_held(what):
    return sql("SELECT 1 FROM holds WHERE what = ?", what)


def _take_room(city):
    sql("INSERT INTO rooms VALUES (?, ?)", step_key(), city)
    write(f"+{city}")
    if city == "Atlantis":
        raise RuntimeError("the reply was lost")
    return f"a room in {city}"


def take_room(city):
    write(f"?{city}")
    while _is_held(city):
        time.sleep(0.02)
    return _take_room(city)


def is_dear(city):
    return city in ("Paris", "Nice")


@activity.defn
async def release(undo: Undo[dict, str]) -> None:
    await asyncio.sleep(0.05)  # So that whatever does not wait for it would come first.
    sql("DELETE FROM rooms WHERE key = ?", undo.step_key)
    write(f"-{undo.input['city']}")


@effect(undo=release, approve=is_dear, on_decline="continue")
async def book(city: str, board: Board = "none") -> str:
    """Book a hotel.

    Args:
        city: Where it is.
        board: Which meals it gives.
    """
    write(f"?{city}")
    while _is_held(city):
        await asyncio.sleep(0.02)
    return _take_room(city)


@effect(undo=release, approve=is_dear, on_decline="continue")
def reserve(city: str, board: Board = "none") -> str:
    """Reserve an inn.

    Args:
        city: Where it is.
        board: Which meals it gives.
    """
    return take_room(city)


@contextmanager
def noting_its_end():
    """For a step whose framework times out, and leaves a tool running."""
    try:
        yield
    finally:
        write("timed out")


def route(function):
    """A way to run an agent. It is the whole of a step."""
    _routes[function.__name__] = step = activity.defn(function)
    return step


@delegation
async def plan(saga: Saga, options: dict) -> str:
    step = _routes[options.pop("route")]
    retries = RetryPolicy(maximum_attempts=options.pop("attempts", 1))
    return await saga.step(step, "Plan a trip.", name="agent", retry_policy=retries, **options)
