"""`make campaign`: ten pieces of a chaos run, each with a seed of its own, and their total.

Each piece's result is saved. One that has a result is not run again, unless `--again` names it.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from dev.chaos.checker import NEEDLESSLY
from dev.chaos.conductor import Findings
from dev.chaos.fleet import ROOT

_WITH_FOLDER = 3
"""Each third piece has a folder for its store."""
_COLUMNS = {
    "clean": "clean",
    "later": "clean later",
    "person": "left for a person",
    "needless": NEEDLESSLY,
}


def _arguments(given: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m dev.chaos.campaign", description=__doc__)
    parser.add_argument("--pieces", type=int, default=10, help="their seeds count from 1")
    parser.add_argument("--runs", type=int, default=1000, help="in each piece")
    parser.add_argument("--faults", type=int, default=100, help="in each piece")
    parser.add_argument("--results", type=Path, default=ROOT / ".chaos", help="a folder")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--again", type=int, nargs="+", metavar="SEED", help="run only these pieces")
    only.add_argument("--total", action="store_true", help="run nothing")
    arguments = parser.parse_args(given)
    if not all(1 <= seed <= arguments.pieces for seed in arguments.again or [1]):
        parser.error(f"give at least one piece, and seeds from 1 to {arguments.pieces}")
    return arguments


def _options(seed: int, given: argparse.Namespace) -> list[str]:
    options = ["--seed", str(seed), "--runs", str(given.runs), "--faults", str(given.faults)]
    return options + ["--folder"] * (seed % _WITH_FOLDER == 0)


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude", "*"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def _run(options: list[str], file: Path) -> None:
    """In a process of its own, so that a piece that crashes costs no other."""
    file.unlink(missing_ok=True)
    commit, draft = _commit(), file.with_suffix(".draft").absolute()
    draft.unlink(missing_ok=True)
    subprocess.run([sys.executable, "-m", "dev.chaos", *options, "--save", draft], cwd=ROOT)
    if draft.exists():
        result = {"options": options, "commit": commit, "findings": json.loads(draft.read_text())}
        draft.write_text(json.dumps(result, indent=1))
        draft.replace(file)


def _saved(options: list[str], file: Path) -> dict[str, Any] | None:
    """That of a piece of another size does not count."""
    result = json.loads(file.read_text()) if file.exists() else None
    return result if result and result["options"] == options else None


def _row(name: object, findings: Findings, note: str = "") -> str:
    counts = [findings.tally["runs"], *(findings.endings[each] for each in _COLUMNS.values())]
    cells = (name, *counts, len(findings.violations))
    return f"{''.join(f'{cell:>11}' for cell in cells)}  {note}".rstrip()


def main(arguments: list[str] | None = None) -> int:
    given, total, rows, missing = _arguments(arguments), Findings(), [], []
    given.results.mkdir(parents=True, exist_ok=True)
    for seed in range(1, given.pieces + 1):
        piece = _options(seed, given), given.results / f"piece-{seed}.json"
        if seed in given.again if given.again else not (given.total or _saved(*piece)):
            _run(*piece)
        if (result := _saved(*piece)) is None:
            missing.append(str(seed))
            continue
        total.add(findings := Findings.model_validate(result["findings"]))
        rows.append(
            _row(seed, findings, f"{result['commit']}{' folder' * ('--folder' in piece[0])}")
        )
    heading = "".join(f"{name:>11}" for name in ("seed", "runs", *_COLUMNS, "violations"))
    print(total.summary(), "", *total.violations, heading, *rows, _row("total", total), sep="\n")
    if missing:
        print(f"\nno result for: {' '.join(missing)}")
    return int(bool(total.violations or missing))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
