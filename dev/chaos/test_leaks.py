"""A worker holds no more after a thousand cancels than before them."""

import asyncio
import sys

import pytest

from countermand.testing import Behaviour

AT_ONCE = 20
# Each is far less than one for each cancel. Idle connections and Temporal's pollers come and go.
SLACK = {"sockets": AT_ONCE, "files": AT_ONCE, "tasks": 10, "objects": 900, "megabytes": 25}


@pytest.mark.rare
@pytest.mark.timeout(1200)
async def test_sockets_tasks_and_memory_return_to_where_they_were(fleet, agent):
    agent.behaviour = Behaviour(chunks=1, then="wait")
    await fleet.spawn("dev.chaos.leaks", env={"COUNTERMAND_LOG_LEVEL": "error"})
    room = asyncio.Semaphore(AT_ONCE)

    async def cancel_one(name):
        async with room:
            run = await fleet.start("chore", name)
            await agent.wait_for("replied", containing=name, timeout=300)
            await run.cancel()
            outcome = await run.outcome()
            assert (outcome.state, outcome.clean) == ("canceled", True)

    async def vitals_after(numbers):
        await asyncio.gather(*(cancel_one(f"<{number}>") for number in numbers))
        return (await (await fleet.start("vitals")).outcome()).result

    def excess(now):
        return {name: now[name] - before[name] for name in now if now[name] > limits[name]}

    before = await vitals_after(range(-100, 0))
    limits = {name: before[name] + slack for name, slack in SLACK.items()}
    after = await vitals_after(range(1000))
    for _ in range(30):  # The last runs' watchers may still be closing.
        if excess(after):
            after = await vitals_after([])
    print(f"before: {before}\nafter: {after}", file=sys.stderr)
    assert excess(after) == {}
    assert len(agent.entries("canceled")) == len(agent.tasks) == 1100
    assert not agent.working
