"""The checker fails when a promise is really broken."""

import pytest

from dev.chaos.bugs import BUGS
from dev.chaos.conductor import Findings, Piece, conduct

pytestmark = pytest.mark.timeout(900)

IN_CI = ("no-undo", "no-cancel")


@pytest.mark.parametrize(
    "bug", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.rare) for name in BUGS]
)
async def test_a_fleet_with_this_bug_is_caught(tmp_path, bug):
    findings = Findings()
    await conduct(Piece(seed=1, runs=8, faults=0, workers=1, bug=bug), tmp_path, findings)
    false_cleans = [each for each in findings.violations if "clean, but" in each]
    assert any(BUGS[bug].complaint in each for each in false_cleans), findings.violations
