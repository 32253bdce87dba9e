"""A value that mostly repeats earlier ones costs about what is new in it."""

import json
import random
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from temporalio.converter import StorageDriverStoreContext
from temporalio.worker import Worker

from countermand import Unavailable
from countermand.model import limits
from countermand.model.errors import Lost
from countermand.settings.store import cuts
from countermand.settings.store.segments import Recipe
from tests.support import codecs, talks
from tests.support.fleet import shown
from tests.support.talks import message, references, segmented, talk

pytestmark = pytest.mark.heavy


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("??/*"))


async def keep(driver, value):
    payload = talks.as_payload(value)
    [claim] = await driver.store(StorageDriverStoreContext(), [payload])
    return claim, payload


@pytest.mark.parametrize(
    "shape",
    [
        "grows",
        pytest.param("has a new head", marks=pytest.mark.rare),
        pytest.param("has a long tail", marks=pytest.mark.rare),
        pytest.param("slides", marks=pytest.mark.rare),
    ],
)
async def test_500_turns_cost_what_is_new_in_each(fleet, tmp_path, shape):
    driver, said = await segmented(fleet, tmp_path), [message(n, 600) for n in range(500)]
    tools, sizes = [message(-n, 600) for n in range(1, 30)], []
    for turn in range(1, 501):
        value = {
            "head": message(1000 + turn, turn % 50) if shape == "has a new head" else "",
            "messages": said[max(turn - 200, 0) if shape == "slides" else 0 : turn],
            "tools": tools if shape == "has a long tail" else [],
        }
        claim, payload = await keep(driver, value)
        sizes.append(len(json.dumps(claim.claim_data)))
    assert sum(sizes[-100:]) / 100 < 8000 and max(sizes) < limits.INLINE_BYTES
    assert size_of(tmp_path) < 2 * len(json.dumps(said))
    assert await (await segmented(fleet, tmp_path)).retrieve(None, [claim]) == [payload]


async def test_a_new_process_shares_what_another_has_stored(fleet, tmp_path):
    said = [message(n, 1000) for n in range(600)]
    await keep(await segmented(fleet, tmp_path), said[:-1])
    before = size_of(tmp_path)
    claim, _ = await keep(await segmented(fleet, tmp_path), said)
    assert 0 < before == size_of(tmp_path)
    assert len(json.dumps(claim.claim_data)) < cuts.LONG.most


async def test_a_value_that_comes_once_and_fits_in_history_costs_no_write(fleet, tmp_path):
    await keep(await segmented(fleet, tmp_path), message(0, 70_000))
    assert size_of(tmp_path) == 0


@settings(max_examples=30, deadline=None)
@given(st.binary(min_size=1, max_size=300), st.integers(0, 40_000))
def test_any_bytes_are_cut_whole_into_segments_of_a_bounded_size(pattern, length):
    for content in ((pattern * length)[:length], random.Random(pattern).randbytes(length)):
        segments = cuts.SHORT.cut(content)
        assert b"".join(segments) == content
        assert all(cuts.SHORT.least <= len(each) <= cuts.SHORT.most + 256 for each in segments[:-1])


async def test_a_missing_or_damaged_segment_is_a_lost_value(fleet, tmp_path):
    claim, _ = await keep(await segmented(fleet, tmp_path), message(0, 200_000))
    digest = Recipe.of(claim.claim_data).digests[-1]
    (path := tmp_path / digest[:2] / digest).write_text("other")
    with pytest.raises(Lost, match="damaged"):
        await (await segmented(fleet, tmp_path)).retrieve(None, [claim])
    path.unlink()
    with pytest.raises(Lost) as raised:
        await (await segmented(fleet, tmp_path)).retrieve(None, [claim])
    assert raised.value.may_return
    claim.claim_data["recipe"] = "nonsense"
    with pytest.raises(Unavailable, match="malformed"):
        await (await segmented(fleet, tmp_path)).retrieve(None, [claim])


async def test_a_loops_history_grows_in_line_with_its_turns_and_needs_no_folder(fleet):
    run = await fleet.start(talk, {"turns": 30, "size": 3000})
    assert (await run.outcome()).result == talks.expected(30, 3000)
    sent = await references(fleet, run)
    assert max(each.ByteSize() for each in sent[15:]) < 20_000  # They stand for 45 to 90 kB.
    assert size_of(fleet.folder / "store") == 0


async def test_the_earlier_turns_that_a_chats_runs_read_are_shared_between_them(fleet):
    sizes = []
    for turns in range(20, 26):
        run = await fleet.start(talks.reply, turns)
        assert (await run.outcome()).result == talks.expected(turns, 3000)[-1]
        sizes.append(sum(e.ByteSize() for e in await talks.events(fleet, run)))
    assert sizes[-1] < sizes[0] / 2


async def test_a_codec_that_encrypts_is_not_bypassed(fleet):
    fleet.config["codec"] = f"{codecs.__name__}:Bound"
    run = await fleet.start(talk, {"turns": 4, "size": 40_000})
    assert (await run.outcome()).result == talks.expected(4, 40_000)
    *small, large = await references(fleet, run)
    assert {each.metadata["encoding"] for each in small} == {b"binary/encrypted"}
    assert json.loads(large.data)["driverName"] == "countermand.folder"
    [stored] = (fleet.folder / "store").glob("??/*")
    assert message(0, 40_000)["text"][:50].encode() not in stored.read_bytes()


async def test_a_worker_without_the_plugin_still_reads_what_it_is_given(fleet):
    client = await fleet.temporal.connect()
    async with Worker(client, task_queue=f"{fleet.queue}-plain", activities=[talks.answer]):
        run = await fleet.start(talk, {"turns": 4, "size": 20_000, "on": f"{fleet.queue}-plain"})
        assert (await run.outcome()).result == talks.expected(4, 20_000)


async def test_a_run_replays_and_stops_while_the_store_of_its_conversation_is_down(fleet):
    async with fleet.serving(talk):
        run = await fleet.start(talk, {"turns": 3, "size": 100_000, "asks": True})
        await shown(run, lambda outcome: outcome.questions)
    assert size_of(fleet.folder / "store") > 0
    await fleet.serve(talk)
    shutil.rmtree(fleet.folder / "store")
    (fleet.folder / "store").write_text("no folder")
    await run.cancel()
    assert (await run.outcome()).clean
