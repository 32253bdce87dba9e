"""A run's memo fits the 65,535 bytes that Temporal's listing has for it on MySQL."""

import pytest
from temporalio import workflow

from countermand import Saga, delegation
from countermand.model import limits, names
from countermand.ops.replay import ReplayCheck
from tests.support.fleet import shown
from tests.support.steps import do

BLOB = 65_535
LARGE = "x" * 70_000


@delegation
async def bulky(saga: Saga, text: str) -> str:
    if not workflow.info().continued_run_id and text.startswith("again"):
        await saga.continue_as_new(text)
    saga.emit("notes", text)
    await do(saga, "one")
    saga.emit("more", text[:30_000])
    await saga.ask("Go on?")
    return text


@delegation
async def above(saga: Saga, text: str) -> str:
    return await saga.delegate(bulky, text[:40_000], name="below")


async def memo_bytes(fleet, id):
    handle = (await fleet.client()).temporal.get_workflow_handle(id)
    return (await handle.describe()).raw_info.memo.ByteSize()


@pytest.mark.parametrize(
    ("codec", "text"),
    [
        pytest.param(None, LARGE[:45_000], id="plain"),
        pytest.param(
            "tests.support.codecs:Bound",
            f"again{LARGE[:30_000]}",
            id="codec",
            marks=pytest.mark.heavy,
        ),
    ],
)
async def test_a_large_result_and_large_output_leave_the_memo_small(fleet, book, codec, text):
    fleet.config["codec"] = codec
    async with fleet.serving(bulky):
        run = await fleet.start(bulky, text)
        await shown(run, lambda outcome: outcome.questions)
        assert await memo_bytes(fleet, run.id) < BLOB
    await fleet.serve(bulky)
    await run.answer("yes")
    outcome = await run.outcome()
    assert outcome.clean and outcome.result == text and book.log == ["+one"]
    assert await memo_bytes(fleet, run.id) < BLOB


@pytest.mark.heavy
async def test_a_parent_gets_the_large_ledger_of_a_canceled_child(fleet, book):
    await fleet.serve(above, bulky)
    run = await fleet.start(above, LARGE)
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    outcome = await run.outcome()
    assert outcome.clean and book.log == ["+one", "-one"]
    assert [await memo_bytes(fleet, id) < BLOB for id in (run.id, f"{run.id}/below")] == [True] * 2
    assert {each.name: len(each.text) for each in await run.artifacts()} == {
        "notes": 40_000,
        "more": 30_000,
    }
    memo = await (await (await fleet.handle(run)).describe()).memo_value(names.OUTCOME)
    assert (memo["state"], memo["clean"]) == ("canceled", True)


@pytest.mark.heavy
@pytest.mark.parametrize(("then", "now"), [(0, 10**9), (10**9, 0)])
async def test_a_replay_writes_as_the_run_did_whatever_the_sizes_are_now(
    fleet, book, monkeypatch, then, now
):
    monkeypatch.setattr(limits, "MEMO_BYTES", then)
    run, client = await fleet.start(bulky, "small"), await fleet.client()
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    assert (await run.outcome()).clean
    monkeypatch.setattr(limits, "MEMO_BYTES", now)
    check = ReplayCheck([bulky], client.config, client.temporal.namespace)
    assert (await check.check(await (await fleet.handle(run)).fetch_history())).problem is None
