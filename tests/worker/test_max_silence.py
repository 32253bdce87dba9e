"""A step with `max_silence` is given up soon if its worker is gone, and never while it is there."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.client import AsyncActivityHandle
from temporalio.common import RetryPolicy
from temporalio.service import RPCError, RPCStatusCode

from countermand import Saga, delegation
from countermand.worker.steps import attempts, overruns
from tests.support import steps
from tests.support.fleet import effects, eventually, shown

pytestmark = pytest.mark.heavy

SILENCE = 3


@activity.defn
async def tool(name: str) -> str:
    activity.heartbeat()  # As a framework does for any tool.
    try:
        return await steps.act(name)
    except asyncio.CancelledError:
        steps.current.log.append("cut off")
        raise


@delegation
async def calling(saga: Saga) -> None:
    once = RetryPolicy(maximum_attempts=1)
    with saga.as_step("a", undo=steps.revert, input="a", max_silence=SILENCE, retry_policy=once):
        await workflow.execute_activity(tool, "a", start_to_close_timeout=timedelta(hours=1))


@pytest.fixture
def beats(monkeypatch):
    async def counted(*arguments):
        sent.append(None)
        await heartbeat(*arguments)

    sent, heartbeat = [], AsyncActivityHandle.heartbeat
    monkeypatch.setattr(AsyncActivityHandle, "heartbeat", counted)
    return sent


@pytest.mark.rare
async def test_it_is_not_cut_off_when_its_run_has_closed(fleet, book, beats):
    book.hold("+a")
    await fleet.serve(calling, tool, steps.revert)
    run = await fleet.start(calling)
    await book.reached("+a")
    await (await fleet.handle(run)).terminate()
    await eventually(lambda: len(beats) > 15 or book.log)
    book.release()
    assert (await eventually(lambda: book.log))[0] == "+a"


@pytest.mark.rare
async def test_a_cancel_still_waits_for_it_long_past_its_silence(fleet, book, beats):
    book.hold("+a")
    await fleet.serve(calling, tool, steps.revert)
    run = await fleet.start(calling, grace="1h")
    await book.reached("+a")
    await run.cancel()
    await shown(run, lambda outcome: outcome.state == "canceling")
    await eventually(lambda: len(beats) > 15 or book.log)  # Past the SDK's own timer, too.
    book.release()
    outcome = await run.outcome()
    assert (outcome.clean, effects(outcome), book.log) == (True, {"a": "undone"}, ["+a", "-a"])
    assert book.undos["a"].result == "A"


async def test_a_worker_that_cannot_reach_temporal_ends_it_before_the_undo(
    fleet, book, monkeypatch
):
    async def unreachable(*_):
        raise RPCError("no route", RPCStatusCode.UNAVAILABLE, b"")

    for call in ("heartbeat", "fail"):
        monkeypatch.setattr(AsyncActivityHandle, call, unreachable)
    monkeypatch.setattr(overruns, "send_late", lambda *_: asyncio.sleep(0))
    monkeypatch.setattr(attempts._Heartbeats, "beat_unready", lambda _: None)
    book.hold("+a")
    await fleet.serve(calling, tool, steps.revert)
    outcome = await (await fleet.start(calling)).outcome()
    assert (outcome.state, outcome.clean, book.log) == ("failed", True, ["cut off", "-a"])
