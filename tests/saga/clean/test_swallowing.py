"""Code that swallows every exception in a loop does not take its worker down."""

import asyncio
import signal

import pytest

from countermand import Saga, delegation
from countermand.testing import Behaviour


@delegation
async def stubborn(saga: Saga, call: str) -> None:
    await saga.delegate("agent", "first")
    while True:
        try:  # noqa: SIM105
            await (saga.delegate("agent", "again") if call == "delegate" else asyncio.sleep(600))
        except BaseException:
            pass


@pytest.mark.parametrize("call", ["delegate", "sleep"])
@pytest.mark.heavy
async def test_the_worker_goes_on_and_ends_on_sigterm(fleet, agent, call):
    agent.when = {"again": Behaviour(then="wait")}
    worker = await fleet.spawn(__name__)
    for count in (1, 2):
        run = await fleet.start("stubborn", call, grace=0)
        await agent.wait_for("completed", count)
        async for event in run.events():
            if event.source == "agent" and event.state == "completed":
                await run.cancel()
        assert (await run.outcome()).state == "canceled" and not agent.working
    worker.send_signal(signal.SIGTERM)
    assert await worker.wait() == 0
