"""The campaign runs each piece once, and adds up what was saved."""

import subprocess
from collections import Counter

import pytest

from dev.chaos import campaign
from dev.chaos.conductor import Findings


@pytest.fixture
def pieces(monkeypatch):
    """Stands in for each piece's process. `then` has what goes wrong, by seed."""

    def run(command, **_):
        seed = int(command[command.index("--seed") + 1])
        run.seen.append((seed, "--folder" in command))
        if run.then.get(seed) != "crashes":
            violations = [f"seed {seed} is wrong"] * (seed in run.then)
            findings = Findings(tally=Counter(runs=7), violations=violations)
            command[-1].write_text(findings.model_dump_json())

    run.seen, run.then = [], {}
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(campaign, "_commit", lambda: "abc")
    return run


def test_only_pieces_with_no_result_or_that_are_named_run_again(pieces, tmp_path, capsys):
    def main(*more):
        pieces.seen.clear()
        status = campaign.main(["--pieces", "3", "--results", str(tmp_path), *more])
        total = next(row for row in capsys.readouterr().out.splitlines() if "total" in row).split()
        return status, pieces.seen, (total[1], total[-1])

    pieces.then = {1: "violates", 2: "crashes"}
    assert main() == (1, [(1, False), (2, False), (3, True)], ("14", "1"))
    pieces.then = {}
    assert main("--total") == (1, [], ("14", "1"))
    assert main() == (1, [(2, False)], ("21", "1"))
    assert main("--again", "1") == (0, [(1, False)], ("21", "0"))
    assert len(main("--runs", "5")[1]) == 3
