"""`cancel --keep`, `undo` and `resume` on the command line, judged by the steps' own book."""

import asyncio
import signal

import pytest

from tests.after_stop.script import asking, started, stopped
from tests.support.fleet import eventually

pytestmark = pytest.mark.heavy
SERVED = ("tests.after_stop.script", "tests.support.steps")
WHO = "\x1b[2J[bold]eve"
SPELLED = r"\x1b[2J[bold]eve"


def rows(done):
    return [" ".join(line.strip("│├└─ ").split()) for line in done.out.splitlines()]


async def test_work_is_kept_reused_and_undone_and_each_command_says_by_whom(fleet, book):
    run = await asking(await started(fleet, "a", "b", "c", "mail:m", "wait"))
    cancel = ("cancel", run.id, "--keep", "a", "--keep", "b", "--by", WHO)
    foreseen = rows(await fleet.cli(*cancel, "--dry-run"))
    assert foreseen[1:] == ["undo c", "keep a", "keep b", "leave m (irreversible)"]
    kept = await fleet.cli(*cancel, "--wait")
    assert (kept.code, book.standing) == (0, {"a", "b", "m"})
    assert f"decision a, b kept by {SPELLED}" in rows(kept)
    assert f"countermand resume {run.id}" in kept.out and f"countermand undo {run.id}" in kept.out

    (file := fleet.folder / "words.yaml").write_text("- a\n- b\n- mail:m\n- d\n")
    resume = ("resume", run.id, "--id", new := f"{run.id}-2", "--input", f"@{file}", "--by", WHO)
    assert (await fleet.cli(*resume, "--dry-run", "--json")).json["reuse"] == ["a", "b", "m"]
    resumed = await fleet.cli(*resume, "--wait")
    assert (resumed.code, book.log[4:]) == (0, ["-c", "+d"])
    assert {"a step kept reused", "d step kept", f"resumes {run.id}"} <= set(rows(resumed))
    again = await fleet.cli("resume", run.id, "--json")
    assert again.json == {"id": new, "resumed_from": run.id} and "already" in again.err

    assert rows(await fleet.cli("undo", new, "b", "--dry-run"))[1:] == [
        "undo b",
        "keep a",
        "keep d",
    ]
    undone = await fleet.cli("undo", new, "--by", WHO)
    assert (undone.code, book.log[6:]) == (0, ["-d", "-b", "-a"])
    assert f"decision all undone by {SPELLED}" in rows(undone) and "m (irreversible)" in undone.out

    shown, watched, audit = await asyncio.gather(
        fleet.cli("show", run.id), fleet.cli("watch", new), fleet.cli("audit", run.id)
    )
    assert {f"resumed as {new}", f"decision the run resumed by {SPELLED}"} <= set(rows(shown))
    assert "countermand undo" not in shown.out
    assert any(row.endswith("s a step kept reused") for row in rows(watched))
    assert f"as {new} by {SPELLED}" in audit.out
    assert not any("\x1b" in done.out + done.err for done in (kept, undone, shown, watched, audit))


@pytest.mark.rare
async def test_a_wrong_order_is_refused_and_changes_nothing(fleet, book):
    old = await stopped(fleet, "a", "wait")
    open = await asking(await started(fleet, "b", "wait", labels={"team": "x"}))
    refusals = {
        ("cancel", open.id, "--keep", WHO): "it has started: b",
        ("cancel", open.id, "--keep", "b", "--keep-all"): "either",
        ("cancel", "--label", "team=x", "--keep", "b"): "give --keep-all",
        ("undo", open.id): "while it is open",
        ("undo", old.id, ""): "nothing called ''",
        ("resume", old.id, "--input", "[1]"): "valid string",
        ("resume", old.id, "--budget", "lots"): "budget",
        ("resume", old.id, "--id", open.id): "in use",
    }
    for arguments, cause in refusals.items():
        done = await fleet.cli(*arguments, "--json")
        assert done.code == 2 and cause in done.json["error"] and "\x1b" not in done.err, arguments
    assert (await open.show()).state == "input-required" and not (await old.show()).resumed_by
    bulk = await fleet.cli("cancel", "--label", "team=x", "--keep-all", "--wait", "--json")
    assert bulk.json["runs"] == [{"id": open.id, "state": "canceled", "clean": True}]
    assert book.log == ["+a", "+b"]


async def test_to_raise_one_limit_does_not_lift_the_other(fleet, book):
    run = await stopped(fleet, "wait", budget={"usd": 1, "tokens": 9})
    done = await fleet.cli("resume", run.id, "--budget", "5", "--input", "[]", "--wait", "--json")
    assert done.json["spend"]["budget"] == {"usd": "5", "tokens": 9}


@pytest.mark.rare
async def test_an_undo_goes_on_after_ctrl_c(fleet, book):
    await (run := await started(fleet, "a")).outcome()
    book.hold("-a")
    # Tests that a shell runs in the background ignore Ctrl-C, and would pass that on.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = await fleet.process("undo", run.id, stderr=asyncio.subprocess.PIPE)
    await book.reached("-a")
    process.send_signal(signal.SIGINT)
    _, err = await process.communicate()
    assert process.returncode == 130 and b"the order goes on" in err and b"Traceback" not in err
    book.release()
    await eventually(lambda: not book.standing)


@pytest.mark.rare
async def test_a_resume_says_that_it_waits_for_a_worker(fleet, book):
    async with fleet.serving(*SERVED):
        run = await stopped(fleet, "a", "wait")
    process = await fleet.process("resume", run.id, stderr=asyncio.subprocess.PIPE)
    assert b"no worker is polling" in await process.stderr.readline()
    await fleet.serve(*SERVED)
    out, _ = await process.communicate()
    assert (process.returncode, out.decode()) == (0, f"{run.id}-resumed\n")
