"""The checker fails when a promise is really broken."""

import pkgutil
from types import SimpleNamespace

import pytest

from dev.chaos.bugs import BUGS
from dev.chaos.checker import claims
from dev.chaos.checker.evidence import Deeds, Work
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
