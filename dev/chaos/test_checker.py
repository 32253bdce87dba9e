"""The checker fails when a promise is really broken."""

import pytest

from dev.chaos import conductor

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize(
    ("part", "complaints"),
    [
        ("undo", ["is called undone, but the bank had seen no undo", "clean, but the bank held"]),
        ("cancel", ["is called confirmed, but was still working", "clean, but task-"]),
    ],
)
async def test_a_fleet_without_this_part_is_caught(tmp_path, part, complaints):
    findings = await conductor.conduct(
        tmp_path, seed=1, runs=12, faults=0, workers=1, without=[part]
    )
    said = "\n".join(findings.violations)
    assert [complaint for complaint in complaints if complaint not in said] == []
