"""Temporal's listing is throttled, and late."""

import asyncio
import time

import pytest

from countermand import Saga, Unavailable, connect, delegation
from countermand.addons.bulk import selectors
from countermand.client import listing_lag
from countermand.model import names
from countermand.ops.doctor import run_checks
from countermand.ops.replay import histories
from countermand.ops.store_cleanup import clean
from countermand.saga.visibility import LABELS, STATE
from countermand.settings import visibility_reads
from tests.support.fleet import eventually, reset, shown
from tests.support.steps import do

ACME = {"tenant": "acme"}


@delegation
async def errand(saga: Saga, name: str) -> None:
    await do(saga, name)
    if name != "quick":
        await saga.ask("And then?")


async def test_no_worker_start_cancel_or_outcome_reads_the_listing(fleet, book, throttled_listing):
    throttled_listing.refuses = lambda _: True
    run = await fleet.start(errand, "one", labels=ACME)
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    assert (await run.outcome()).clean and book.log == ["+one", "-one"]
    assert await (await fleet.client()).run(f"{fleet.queue}-unused").cancel(before_start=True)
    assert throttled_listing.reads == 0
    found = (await (await fleet.handle(run)).describe()).typed_search_attributes
    assert (found[STATE], list(found[LABELS])) == ("canceled", ["tenant=acme"])


@pytest.mark.heavy
async def test_a_burst_of_starts_from_new_clients_all_succeed(fleet):
    temporal = await fleet.temporal.connect()

    async def start(number):
        client = await connect(temporal, task_queue=fleet.queue, config=fleet.config_file)
        run = await client.start(errand, "one", labels=ACME)
        handle = temporal.get_workflow_handle(run.id)
        await handle.terminate()
        return list((await handle.describe()).typed_search_attributes[LABELS])

    assert await asyncio.gather(*map(start, range(200))) == [["tenant=acme"]] * 200


@pytest.mark.heavy
async def test_a_block_holds_with_no_listing_and_its_cancel_goes_on(
    fleet, book, throttled_listing, monkeypatch
):
    monkeypatch.setattr(selectors, "_SPELLING_SECONDS", 0.2)
    monkeypatch.setattr(listing_lag, "PATIENCE", 0.2)
    client = await fleet.client()
    throttled_listing.refuses = lambda _: True
    with pytest.raises(Unavailable, match="the cancel is recorded"):
        await client.cancel_all("abuse", labels=ACME, block=True)
    outcome = await (await fleet.start(errand, "one", labels=ACME)).outcome()
    assert (outcome.reason.code, book.begun) == ("abuse", [])


@pytest.mark.heavy
async def test_all_that_lists_waits_its_turn(fleet, book, throttled_listing):
    del fleet.config["store"]
    throttled_listing.refuses = lambda number: number % 2
    run, client = await fleet.start(errand, "one", labels=ACME), await fleet.client()
    await shown(run, lambda outcome: outcome.questions)

    async def replayed():
        return [each.workflow_id async for each in histories(client)]

    ids, swept, checks = await asyncio.gather(
        replayed(), client.sweep(), run_checks(client.config, fleet.client, [])
    )
    assert run.id in ids and swept == [] and [each for each in checks if not each.ok] == []
    assert run.id in [each.id for each in await client.runs(labels=ACME)]
    receipt = await client.cancel_all(labels=ACME, wait=True)
    assert receipt.clean and [each.id for each in receipt.runs] == [run.id]


async def test_a_listing_that_stays_throttled_is_an_error(fleet, throttled_listing, monkeypatch):
    monkeypatch.setattr(visibility_reads, "PATIENCE", 0.05)
    throttled_listing.refuses = lambda _: True
    with pytest.raises(Unavailable, match="rate limit"):
        await (await fleet.client()).runs()


@pytest.mark.heavy
async def test_a_replay_and_a_dry_sweep_have_runs_that_are_listed_late(fleet, late_listing):
    client, late_listing.seconds = await fleet.client(), 1.5
    young, ended = await client.start(errand, "young"), await client.start(errand, "ended")
    await (await fleet.handle(ended)).terminate()

    async def replayed():
        return [each.workflow_id async for each in histories(client)]

    assert await asyncio.gather(replayed(), client.sweep(dry_run=True)) == [[young.id], [ended.id]]


async def test_a_listing_that_is_far_behind_stops_a_clean_up_and_fails_doctor(
    fleet, late_listing, monkeypatch
):
    del fleet.config["store"]
    monkeypatch.setattr(listing_lag, "PATIENCE", 0.2)
    monkeypatch.setattr("countermand.ops.doctor._LONGEST_LAG", 0.2)
    client, late_listing.seconds = await fleet.client(), 3600
    with pytest.raises(Unavailable, match=r"behind.*nothing was changed"):
        await clean(client.temporal, older_than=0, dry_run=True)
    checks = {each.name: each for each in await run_checks(client.config, fleet.client, [])}
    assert not checks["open runs"].ok and "behind" in checks["open runs"].detail


@pytest.mark.heavy
async def test_a_run_is_not_listed_as_clean_while_its_follow_up_is_unlisted(
    fleet, book, late_listing
):
    run, client = (
        await fleet.start(errand, "quick", labels={"q": fleet.queue}),
        await fleet.client(),
    )

    async def listed():
        return [each.clean for each in await client.runs(labels={"q": fleet.queue})]

    async def is_clean():
        return await listed() == [True]

    await eventually(is_clean)
    late_listing.never = (names.FOLLOW_UP,)
    book.failing = {"-quick"}
    assert not (await run.undo()).clean
    assert await listed() == [False]


@pytest.mark.heavy
@pytest.mark.parametrize("id", ["plain", 'with "quotes"'])
async def test_a_second_reset_undoes_the_work_of_a_first_that_is_listed_late(
    fleet, book, late_listing, id
):
    run = await fleet.start(errand, "one", id=f"{fleet.queue} {id}")
    temporal = (await fleet.client()).temporal
    first = (await (await fleet.handle(run)).describe()).run_id
    for resets in range(2):
        await eventually(lambda times=resets + 1: book.log.count("+one") == times)
        await shown(run, lambda outcome: outcome.questions)
        if resets:
            started = (await (await fleet.handle(run)).describe()).start_time.timestamp()
            late_listing.seconds = time.time() - started + 1
        await reset(temporal, run.id, execution=first)
    await eventually(lambda: book.log.count("+one") == 3)
    await run.cancel()
    assert (await run.outcome()).clean
    assert book.keys["-one"] == [f"{key}.undo" for key in book.keys["+one"]]
