"""The `@effect` functions, and a step that calls them as an agent would. 0.2.0 cannot import this.

Each works for a time under the work log's eyes, and only then acts on the bank.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from typing import Any

import httpx
from temporalio import activity

from countermand import Saga, Undo, effect, step_key
from dev.chaos.program import steps
from dev.chaos.program.delegations import AGENTS, Kept
from dev.chaos.program.node import Node
from dev.chaos.program.steps import ATTEMPT

_PATIENCE = 0.5
"""Seconds for which an impatient caller waits."""


def kept_in(results: object) -> Kept:
    """The names of the holds that the results of these calls tell of."""
    return sorted(set(re.findall(r"<held ([\w.-]+)>", str(results))))


def _result(mark: str, raises: bool) -> str:
    if raises:
        raise ConnectionError("the reply was lost")
    return f"<held {mark.partition(':')[2].partition('~')[0]}>"


async def _hold(mark: str, seconds: float, raises: bool) -> str:
    await steps.work_for(mark, seconds, os.getpid())
    await steps._put("holds/{}", mark, step_key())
    return _result(mark, raises)


def _hold_sync(mark: str, seconds: float, raises: bool) -> str:
    steps.block_for(mark, seconds)
    url = f"{os.environ['BANK_URL']}/holds/{steps._key(mark, step_key())}"
    httpx.put(url, json={"amount": "1"}, trust_env=False, verify=False).raise_for_status()
    return _result(mark, raises)


@activity.defn
async def release(undo: Undo[dict[str, Any], str]) -> None:
    await steps._put("holds/{}/void", undo.input["mark"], undo.step_key)


@effect(undo=release, timeout=ATTEMPT, undo_timeout=ATTEMPT)
async def reserve(mark: str, seconds: float, raises: bool) -> str:
    """Hold money. A cancel waits for it."""
    return await _hold(mark, seconds, raises)


@effect(undo=release, timeout=ATTEMPT, undo_timeout=ATTEMPT, on_cancel="interrupt")
async def reserve_or_stop(mark: str, seconds: float, raises: bool) -> str:
    """Hold money. A cancel ends it."""
    return await _hold(mark, seconds, raises)


@effect(undo=release, timeout=ATTEMPT, undo_timeout=ATTEMPT)
def reserve_in_thread(mark: str, seconds: float, raises: bool) -> str:
    """Hold money, in a thread."""
    return _hold_sync(mark, seconds, raises)


@effect(undo=release, timeout=ATTEMPT, undo_timeout=ATTEMPT)
def reserve_in_place(mark: str, seconds: float, raises: bool) -> str:
    """Hold money, and block the event loop of its caller meanwhile."""
    return _hold_sync(mark, seconds, raises)


@effect(read_only=True, timeout=ATTEMPT)
async def look(mark: str, seconds: float, raises: bool) -> None:
    """Change nothing."""
    await steps.work_for(mark, seconds, os.getpid())
    _result(mark, raises)


@effect(irreversible=True, timeout=ATTEMPT)
async def mail(mark: str, seconds: float, raises: bool) -> None:
    """Send a letter."""
    await steps.work_for(mark, seconds, os.getpid())
    await steps._put("letters/{}", mark, step_key())
    _result(mark, raises)


TOOLS: list[Callable[..., Any]] = [reserve, reserve_or_stop, reserve_in_thread, look, mail]


async def _call(call: Node, ref: str) -> object:
    arguments = f"{call.label}~{ref}", call.seconds, call.manner == "raises"
    with contextlib.suppress(*[Exception] * call.caught):
        async with asyncio.timeout(_PATIENCE if call.manner == "impatient" else None):
            match call.function:
                case "reserve_in_thread":
                    return await asyncio.to_thread(reserve_in_thread, *arguments)
                case "reserve_in_place":
                    return reserve_in_place(*arguments)
            return await next(t for t in TOOLS if t.__name__ == call.function)(*arguments)
    return None


@activity.defn
async def act(agent: Node) -> Kept:
    """The ref of each call tells when its attempt began, by Temporal's clock."""
    info = activity.info()
    ref = "" if agent.steady else str(round(info.started_time.timestamp() * 1000))
    if agent.manner == "at-once":
        results = await asyncio.gather(*(_call(call, ref) for call in agent.members))
    else:
        results = [await _call(call, ref) for call in agent.members]
    await asyncio.sleep(agent.seconds)
    if agent.manner == "fails-once" and info.attempt == 1:
        raise ConnectionError("the model is down")
    return kept_in(results)


async def _in_one_step(saga: Saga, agent: Node) -> Kept:
    return await saga.step(
        act,
        agent,
        timeout=3 * ATTEMPT,
        read_only=agent.read_only,
        on_cancel="interrupt" if agent.interrupts else "wait",
    )


AGENTS["agent"] = _in_one_step
