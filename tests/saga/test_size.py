"""Large values, many children, and the limits past which a run winds down."""

from pathlib import Path

import pytest
from temporalio import activity

from countermand import Part, Saga, Undo, delegation
from countermand.model import limits
from countermand.testing import Behaviour
from tests.support import steps
from tests.support.fleet import shown, stops
from tests.support.steps import ask, do

pytestmark = pytest.mark.heavy


@delegation
async def single(saga: Saga) -> None:
    await ask(saga, "task")


@delegation
async def nested(saga: Saga) -> None:
    await saga.delegate(single)


@pytest.mark.parametrize(
    ("root", "chunks", "size"),
    [
        (nested, 1, 5_000_000),
        pytest.param(single, 20_000, 250, marks=pytest.mark.rare),
        pytest.param(single, 5, 10**7, marks=pytest.mark.rare),
    ],
)
async def test_large_output_comes_back_whole_and_history_stays_small(
    fleet, agent, tmp_path, root, chunks, size
):
    behaviour = agent.behaviour = Behaviour(chunks=chunks, chunk_size=size, then="wait")
    run = await fleet.start(root)
    await agent.wait_for("chunk", chunks, timeout=150)
    await run.cancel()
    outcome = await run.outcome()
    assert outcome.clean and not agent.working
    assert len(outcome.model_dump_json()) < 10_000 and outcome.artifacts[0].parts[0].ref

    done = await fleet.cli("artifacts", run.id, "--out", tmp_path / "out", "--json")
    [saved] = done.json
    whole = "".join(behaviour.chunk(index).text for index in range(chunks))
    same = Path(saved["path"]).read_text() == whole
    assert same  # Not compared in the assertion, which would print megabytes.
    info = (await (await fleet.handle(run)).describe()).raw_info
    assert info.history_length < 1500 and info.history_size_bytes < 3 * limits.MIB


@activity.defn
async def double(text: str) -> str:
    return text * 2


@activity.defn
async def halve(undo: Undo[str, str]) -> None:
    steps.current.log.append((len(undo.input), len(undo.result)))


@delegation
async def echo(saga: Saga, text: str) -> str:
    return await saga.step(double, text, undo=halve)


@delegation
async def bulky(saga: Saga, text: str) -> str:
    doubled = await saga.delegate(echo, text, adopt=True)
    # Each is too small for the store, and together they are too large for one workflow task.
    await saga.gather(*(saga.step(double, f"{n}" + text[:100_000]) for n in range(45)))
    await saga.delegate("agent", text)
    await saga.approve("Keep it?")
    return doubled


@pytest.mark.parametrize("answer", ["yes", pytest.param("no", marks=pytest.mark.rare)])
async def test_values_over_temporals_limits_cross_every_boundary(fleet, agent, book, answer):
    text = "x" * 3_000_000
    run = await fleet.start(bulky, text)
    await agent.wait_for("completed", timeout=120)
    await shown(run, lambda outcome: outcome.questions)
    await run.answer(answer)
    outcome = await run.outcome()
    assert outcome.clean and agent.tasks[0].message == text
    assert book.log == ([] if answer == "yes" else [(3_000_000, 6_000_000)])
    assert (outcome.result == text * 2) == (answer == "yes")


@delegation
async def crowd(saga: Saga, count: int) -> None:
    await do(saga, "a")
    await saga.gather(*(ask(saga, f"t{n}") for n in range(count)))


@pytest.mark.rare
async def test_a_thousand_live_children_are_stopped(fleet, agent, book):
    agent.behaviour = Behaviour(chunks=1, then="wait")
    run = await fleet.start(crowd, 1000, grace=150)
    await agent.wait_for("replied", 1000, timeout=150)
    await run.cancel()
    outcome = await run.outcome()
    assert len(agent.entries("canceled")) == len(agent.tasks) == 1000
    assert outcome.clean and set(stops(outcome).values()) == {"confirmed"}


async def test_too_many_children_at_once_are_refused_before_any_is_sent(fleet, agent, book):
    outcome = await (await fleet.start(crowd, 2500)).outcome()
    assert (outcome.state, outcome.reason.code, outcome.clean) == (
        "canceled",
        "limit-exceeded",
        True,
    )
    assert book.log == ["+a", "-a"] and agent.tasks == []
    assert set(stops(outcome).values()) == {"not-started"}


@delegation
async def endless(saga: Saga) -> None:
    for number in range(10**6):
        await do(saga, f"s{number}")


@delegation
async def bottomless(saga: Saga) -> None:
    await saga.delegate(bottomless, name="d")


async def test_a_run_winds_down_while_its_history_has_room_to_undo(fleet, book, monkeypatch):
    monkeypatch.setattr(limits, "HISTORY_EVENTS", 200)
    run = await fleet.start(endless)
    outcome = await run.outcome()
    assert (outcome.reason.code, outcome.clean) == ("limit-exceeded", True)
    assert book.log.count("-s0") == 1 and len(book.log) > 10
    assert (await (await fleet.handle(run)).describe()).history_length < 200 + 40


async def test_endless_nesting_is_stopped(fleet, monkeypatch):
    monkeypatch.setattr(limits, "DEPTH", 3)
    outcome = await (await fleet.start(bottomless)).outcome()
    assert outcome.clean and "nested more than 3 deep" in outcome.error


@delegation
async def named(saga: Saga) -> None:
    await saga.delegate("agent", "task", name="..")
    saga.emit("data", {"é": 1})
    saga.emit("data", Part.file(b"\x00\xff", filename="/etc/passwd"))


async def test_an_artifact_name_cannot_leave_the_folder_or_overwrite(fleet, agent, tmp_path):
    agent.behaviour = Behaviour(chunks=["text"], artifact="../../escape")
    run = await fleet.start(named)
    await run.outcome()
    out = tmp_path / "deep" / "out"
    out.mkdir(parents=True)
    (out / "data.json").write_text("mine")
    saved = await run.save_artifacts(out)
    assert all(each.path.resolve().is_relative_to(out) for each in saved)
    assert [each.path.read_bytes() for each in saved][1:] == [b"\x00\xff", b"text"]
    assert (out / "data.json").read_text() == "mine" and "é" in saved[0].path.read_text()
    assert await run.save_artifacts(out) == saved
