"""ls, audit, a cancel's dry run, and doctor."""

import asyncio

import pytest

from countermand import Saga, delegation
from countermand.client.history import audit
from countermand.testing import Behaviour
from tests.support.fleet import eventually, shown
from tests.support.steps import act, ask, do, recall

WAIT = Behaviour(chunks=1, then="wait")


@delegation
async def side(saga: Saga, name: str) -> None:
    await do(saga, name)


@delegation
async def errand(saga: Saga) -> None:
    await do(saga, "a")
    await saga.step(act, "mail", name="mail", irreversible=True)
    await saga.delegate(side, "kept", name="kept", adopt=False)
    await saga.delegate(side, "adopted", name="adopted")
    await saga.gather(
        ask(saga, "task", undo=recall), ask(saga, "free", on_cancel="detach"), do(saga, "b")
    )


async def under_way(fleet, **options):
    run = await fleet.start(errand, **options)
    await shown(run, lambda outcome: len(outcome.artifacts) == 3)
    return run


@pytest.mark.heavy
async def test_a_dry_run_foretells_the_cancel_and_sends_nothing(fleet, agent, book):
    agent.behaviour = WAIT
    book.hold("+b")
    run = await under_way(fleet)
    forecast = (await fleet.cli("cancel", run.id, "--dry-run", "--json")).json
    assert (await run.show()).state == "working"
    assert (forecast["answer"], forecast["stop"], forecast["wait_for"]) == (
        "accepted",
        ["task"],
        ["b"],
    )
    assert {each["name"]: each["why"] for each in forecast["leave"]} == {
        "mail": "irreversible",
        "kept": "not adopted",
        "free": "detached",
    }
    await run.cancel()
    book.release()
    await run.outcome()
    undone = [line[1:] for line in book.log if line[0] == "-"]
    assert undone == [path.rpartition("/")[2] for path in forecast["undo"]] != []
    assert [entry.message for entry in agent.entries("canceled")] == forecast["stop"]


@pytest.mark.heavy
async def test_the_audit_has_every_door_each_answer_each_undo_and_each_repair(fleet, agent, book):
    agent.behaviour = Behaviour(chunks=1, then="wait", on_cancel="unsupported")
    book.failing.add("-a")
    run = await under_way(fleet, grace=600)
    await (await fleet.handle(run)).cancel(reason="the button")
    await run.cancel("again", by="shop")
    await agent.wait_for("cancel", 3)
    agent.release("task")
    await run.outcome()
    await run.resolve("a", "by hand", by="ops")

    trail = await run.audit()
    cancels = [(line.door, line.reason.note) for line in trail.lines if line.what == "cancel"]
    assert cancels == [("temporal", "the button"), ("client", None)]
    said = [(line.source, line.what, line.text) for line in trail.lines]
    assert any(what == "obstacle" and text.startswith("refused") for _, what, text in said)
    assert ("task", "stopped", "finished") in said and ("adopted/adopted", "undo", "undone") in said
    assert ("a", "undo", "undo-failed: revert failed: -a broke") in said
    assert [(x.by, x.text) for x in trail.lines if x.what == "repair"] == [
        ("ops", "resolve: by hand")
    ]
    spans = [span.name for span in trail.waterfall if span.name.startswith(("stop", "undo"))]
    assert spans == ["stop task", "undo b", "undo task", "undo adopted/adopted", "undo a"]
    text = (await fleet.cli("audit", run.id)).out
    assert "by shop through client" in text and "█" in text


@pytest.mark.heavy
@pytest.mark.rare
async def test_ls_filters_with_the_workers_down(fleet, agent, book):
    ours = {"test": fleet.queue}

    async def listed(**filters):
        runs = await (await fleet.client()).runs(**filters, labels=ours)
        return {r.id.removeprefix(fleet.queue): r for r in runs if r.id.startswith(fleet.queue)}

    async def lists(expected, **filters):
        async def same():
            return set(await listed(**filters)) == expected

        await eventually(same)

    agent.behaviour = WAIT
    worker = await fleet.serve(errand)
    ids = ("-open", "-clean", "-dirty", "-mended", "-orphan", "-stuck")
    open_, clean, dirty, mended, orphan, stuck = await asyncio.gather(
        *(under_way(fleet, id=fleet.queue + id, labels=ours) for id in ids)
    )
    await clean.cancel("tidy")
    await clean.outcome()
    book.failing.add("-a")
    for run in (dirty, mended):
        await run.cancel()
        await run.outcome()
    await mended.resolve("a", "by hand")
    await (await fleet.handle(orphan)).terminate()
    book.hold("-b")
    await stuck.cancel()
    await shown(stuck, lambda outcome: outcome.state == "canceling")
    await lists({"-dirty", "-orphan"}, needs_attention=True)
    await worker.shutdown()

    await lists(set(ids))
    await lists({"-clean", "-dirty", "-mended"}, state="canceled")
    await lists({"-orphan"}, state="failed", reason="orphaned")
    await lists({"-open"}, state="working", delegation="errand")
    await lists({"-clean"}, reason="tidy")
    await lists({"-stuck"}, canceling_over=0)
    await lists(set(), canceling_over="1h")
    await lists(set(), delegation="x' OR WorkflowType != '\\")
    assert "-open/kept" in await listed(children=True)
    assert (await listed())["-mended"].clean and (await clean.show()).clean
    done = await fleet.cli("ls", "--needs-attention", "--delegation", "errand")
    assert dirty.id in done.out and mended.id not in done.out and open_.id not in done.out


@pytest.mark.heavy
async def test_doctor_names_what_is_wrong_and_passes_once_it_is_right(fleet, agent):
    async def failures():
        done = await fleet.cli("doctor", "--json")
        assert done.code == (0 if done.json["ok"] else 1)
        return {check["name"] for check in done.json["checks"] if not check["ok"]}

    fleet.config["sweep_every"] = "1h"
    await agent.go_offline()
    assert await failures() == {
        "agent agent",
        "sweep",
        f"workflows on {fleet.queue}",
        *(f"activities on {fleet.queue}{end}" for end in ("", ".control", ".watch")),
    }
    await agent.go_online()
    await (await fleet.start(side, "warm")).outcome()
    assert await failures() == set() and agent.tasks == []


def test_the_audit_never_has_a_task_told_after_it_has_stopped():
    """A report that comes during a workflow task is written after it, with its earlier time."""
    reader = audit._Reader(None, None, "", lines := [])
    reader._add_once(2.0, "told", "task", None)
    reader._add_once(1.0, "stopped", "task", "confirmed")
    assert [line.what for line in sorted(lines, key=lambda line: line.time)] == ["told", "stopped"]
