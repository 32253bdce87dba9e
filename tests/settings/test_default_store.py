"""With no `store` in the config, no value depends on one machine's disk."""

import hashlib
import random

import pytest
from temporalio import activity

from countermand import Saga, Undo, delegation
from tests.support.fleet import shown


def noise(size):
    return random.Random(size).randbytes(size // 2).hex()


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


@activity.defn
async def render(job: dict) -> str:
    return noise(job["size"])


@activity.defn
async def shred(undo: Undo[dict, str]) -> None:
    with open(undo.input["log"], "a") as log:
        log.write(digest(undo.result))


@delegation
async def report(saga: Saga, job: dict) -> str:
    text = await saga.step(render, job, undo=shred)
    await saga.ask("Publish?")
    return text


@pytest.fixture
def fleet(fleet, tmp_path, monkeypatch):
    del fleet.config["store"]
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "disk-0"))
    return fleet


def disk(fleet, number):
    home = fleet.folder / f"disk-{number}"
    return {"HOME": str(home), "XDG_DATA_HOME": str(home)}


@pytest.mark.heavy
@pytest.mark.parametrize("size", [200_000, 5_000_000])
async def test_workers_and_a_client_with_no_disk_in_common_carry_a_result_and_its_undo(fleet, size):
    log = fleet.folder / "shredded"
    first = await fleet.spawn(__name__, env=disk(fleet, 1))
    kept, undone = [await fleet.start("report", {"size": size, "log": str(log)}) for _ in "ab"]
    for run in (kept, undone):
        await shown(run, lambda outcome: outcome.questions)
    replayed = await fleet.cli("replay", __name__, "--id", kept.id, "--json", env=disk(fleet, 2))
    assert replayed.json == {"checked": 1, "broken": []}
    first.kill()
    await fleet.spawn(__name__, env=disk(fleet, 3))

    await kept.answer("yes")
    await undone.cancel()
    assert digest((await kept.outcome()).result) == digest(noise(size))
    assert (await undone.outcome()).clean and log.read_text() == digest(noise(size))
    assert not list(fleet.folder.glob("disk-*/countermand"))
