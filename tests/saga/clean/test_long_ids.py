"""On a server that takes ids of 255 bytes, as SQL stores do, every derived id fits."""

import pytest

from countermand import Saga, delegation
from countermand.testing import Behaviour, local_temporal
from tests.support.fleet import eventually, shown
from tests.support.steps import ask, do


@pytest.fixture
async def temporal():
    limit = ["--dynamic-config-value", "limit.maxIDLength=255"]
    async with local_temporal(ui_port=None, arguments=limit) as server:
        yield server


@delegation
async def nested(saga: Saga, path: list[str]) -> None:
    await do(saga, path[0], undo_attempts=1)
    await (saga.delegate(nested, path[1:], name="c" * 100) if path[1:] else ask(saga, "task"))


async def test_runs_with_long_ids_settle_and_are_swept_and_mended(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    book.failing.add("-unclean")
    unclean = await fleet.start(nested, ["unclean"], id="u" * 200)
    deep = await fleet.start(nested, ["top", "middle", "low"], id="d" * 250)
    orphans = [await fleet.start(nested, [id[:3]], id=id) for id in ("é" * 127, "short")]
    await agent.wait_for("replied", 4)

    await deep.cancel()
    assert (await deep.outcome()).clean
    assert {event.source async for event in deep.events()} >= {"/".join(["c" * 100] * 2 + ["task"])}

    await unclean.cancel()
    assert (await unclean.outcome()).clean is False
    book.failing.clear()
    assert (await unclean.retry()).clean

    for run in orphans:
        await shown(run, lambda outcome: outcome.artifacts)
        await (await fleet.handle(run)).terminate()
    client = await fleet.client()

    async def both_are_listed():
        return len(await client.sweep(dry_run=True)) == 2

    await eventually(both_are_listed)
    assert set(await client.sweep()) == {run.id for run in orphans}
    for run in orphans:
        await shown(run, lambda outcome: outcome.clean)
    assert not agent.working and not book.standing
