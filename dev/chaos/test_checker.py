"""The checker fails when a promise is really broken."""

import math
import pkgutil
from types import SimpleNamespace

import pytest

from dev.chaos.bugs import BUGS
from dev.chaos.checker import after_stop, claims, clean, leftovers, losses
from dev.chaos.checker.evidence import ANSWER, FILES, SESSION, UNDONE, Deeds, Work
from dev.chaos.conductor import Findings, Piece, conduct

pytestmark = pytest.mark.timeout(900)

IN_CI = ("no-undo", "no-cancel")


@pytest.mark.parametrize(
    "bug", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.rare) for name in BUGS]
)
async def test_a_fleet_with_this_bug_is_caught(tmp_path, bug):
    findings = Findings()
    await conduct(Piece(seed=1, runs=8, faults=0, workers=1, bug=bug), tmp_path, findings)
    kind = "clean, but" if BUGS[bug].is_false_clean else ""
    found = [each for each in findings.violations if kind in each]
    assert any(BUGS[bug].complaint in each for each in found), findings.violations


def test_all_that_a_bug_replaces_exists():
    for target in {target for bug in BUGS.values() for target in bug.replaces}:
        pkgutil.resolve_name(target)


@pytest.mark.parametrize(
    ("manner", "forgotten", "read_back", "is_excused"),
    [
        ("lies-in-stream", {"id"}, False, True),
        ("lies-in-stream", {"id"}, True, False),
        ("lies-in-stream", set(), False, False),
        ("brisk", {"id"}, False, False),
    ],
)
def test_a_false_end_is_excused_only_if_no_read_could_find_it_out(
    manner, forgotten, read_back, is_excused
):
    task = Work("id", began=0, ended=1, completed=False, text="", read_back=read_back)
    done = Deeds({"agent": "streams", "manner": manner}, work=[task])
    child = {"name": "task", "task_id": "id", "state": "completed", "stop": None}
    run = SimpleNamespace(resets=0, forgotten=forgotten)
    complaints = list(claims._task_is_true(run, done, child, text="", time=2))
    assert complaints == ([] if is_excused else ["task is called completed, but had not completed"])


def unclean(steps=(), children=()):
    return {"clean": False, "steps": list(steps), "children": list(children), "artifacts": []}


def call(**fields):
    return {"name": "task-1", "kind": "mcp", "task_id": "id", "steps": [], "children": [], **fields}


@pytest.mark.parametrize(
    ("outcome", "excuse"),
    [
        (unclean([{"name": "lost-ledger", "effect": "attempted"}]), FILES),
        (
            unclean(
                [{"name": "a", "effect": "undo-failed", "detail": "the store has lost its input"}]
            ),
            FILES,
        ),
        (unclean(children=[call(stop="unconfirmed", detail="no evidence")]), f"{ANSWER}task-1"),
        (unclean(children=[call(stop=None, effect="undo-failed", detail="")]), f"{SESSION}task-1"),
    ],
)
def test_a_loss_is_an_excuse_only_if_it_really_happened(outcome, excuse):
    assert not list(leftovers.unfinished(outcome, {excuse}, is_old=False))
    assert list(leftovers.unfinished(outcome, set(), is_old=False))


@pytest.mark.parametrize(
    ("is_old", "id", "is_excused"),
    [(True, "id", True), (True, "undoable:id", False), (False, "id", False)],
)
def test_only_a_call_of_the_release_may_lack_what_the_config_says(is_old, id, is_excused):
    lost = call(task_id=id, stop="killed", effect="unknown", detail="list it in undo_after_error")
    found = list(leftovers.unfinished(unclean(children=[lost]), set(), is_old))
    assert bool(found) != is_excused


@pytest.mark.parametrize(
    ("is_nested", "state", "is_excused"),
    [(True, "failed", True), (True, "completed", False), (False, "failed", False)],
)
def test_reused_work_must_have_stood_unless_its_reused_scope_gave_it_up(
    is_nested, state, is_excused
):
    task = call(state=state, effect="undone", reused=True)
    outcome = unclean(children=[call(name="child-2", children=[task]) if is_nested else task])
    deeds = {"task-1": Deeds({"kind": "task", "undo": True, "agent": "streams"})}
    run = SimpleNamespace(is_resumed=True, deeds=deeds, earlier=[SimpleNamespace(deeds=deeds)])
    found = list(after_stop.what_is_reused_stood(run, SimpleNamespace(outcome=outcome)))
    assert bool(found) != is_excused


def test_only_a_resumed_run_that_began_nothing_may_keep_what_it_took_over():
    kept = {"state": "canceled", "decisions": [{"verb": "keep"}]}
    inherited = [call(name="before-resume", steps=[{"name": "hold-1"}])]
    assert clean._was_refused_at_its_start(unclean([], inherited) | kept)
    assert not clean._was_refused_at_its_start(unclean([{"name": "hold-2"}], inherited) | kept)
    assert not clean._was_refused_at_its_start(unclean([], inherited) | {"state": "canceled"})


def test_a_lost_ledger_excuses_only_an_undo_that_has_landed():
    gap, due = {"name": "lost-ledger"}, {"name": "hold-1", "effect": "undo-due"}
    landed = {FILES, f"{UNDONE}hold-1"}
    assert not list(leftovers.unfinished(unclean([gap, due]), landed, is_old=False))
    assert list(leftovers.unfinished(unclean([gap, due]), {FILES}, is_old=False))
    assert list(leftovers.unfinished(unclean([due]), landed, is_old=False))


def test_a_lost_ledger_does_not_excuse_an_agent_that_works_on():
    task = {
        "kind": "task",
        "agent": "streams",
        "on_cancel": "cancel",
        "undo": False,
        "manner": "endless",
    }
    outcome = unclean([{"name": "lost-ledger"}])
    for ended, is_caught in ((1, False), (math.inf, True)):
        done = Deeds(task, work=[Work("id", 0, ended, completed=False, text="", read_back=False)])
        run = SimpleNamespace(
            lost_files=True, readings=[(outcome, 2)], deeds={"task-1": done}, logs_end=3
        )
        assert bool(list(losses.nothing_is_lost_in_silence(run))) == is_caught
