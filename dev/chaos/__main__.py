"""`python -m dev.chaos`, which is `make chaos`."""

import argparse
import asyncio
import shutil
import sys
import tempfile
import time
from pathlib import Path

from countermand import CountermandError
from countermand.worker import logs
from dev.chaos.conductor import conduct

_SHOWN = 30


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m dev.chaos", description=sys.modules["dev.chaos"].__doc__
    )
    parser.add_argument("--quick", action="store_true", help="60 runs and 10 faults")
    parser.add_argument("--seed", type=int, default=1, help="fixes the plans and the faults")
    parser.add_argument("--runs", type=int, help="default: 1000")
    parser.add_argument("--faults", type=int, help="default: one for every ten runs")
    parser.add_argument(
        "--minutes", type=float, default=60, help="start no run after this long (default: 60)"
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument(
        "--without",
        action="append",
        choices=["undo", "cancel"],
        help="take this out of the workers, to see the checker fail",
    )
    parser.add_argument("--keep", action="store_true", help="keep the evidence even if all is well")
    given = parser.parse_args()
    if given.runs is None:
        given.runs = 60 if given.quick else 1000
    if given.faults is None:
        given.faults = 10 if given.quick else given.runs // 10
    if given.runs < 1 or given.workers < 1 or given.faults < 0:
        parser.error("give at least one run and one worker, and no fewer than 0 faults")
    return given


def main() -> int:
    given, began = _arguments(), time.monotonic()
    logs.configure(level="critical")
    folder = Path(tempfile.mkdtemp(prefix="countermand-chaos-"))
    print(f"seed {given.seed}: {given.runs} runs, {given.faults} faults, in {folder}", flush=True)
    findings = asyncio.run(
        conduct(
            folder,
            seed=given.seed,
            runs=given.runs,
            faults=given.faults,
            workers=given.workers,
            minutes=given.minutes,
            without=given.without,
            say=lambda line: print(f"{time.monotonic() - began:5.0f}s  {line}", flush=True),
        )
    )
    for counts in (findings.faults, findings.tally, findings.outcomes):
        print()
        for name, count in sorted(counts.items()):
            print(f"{count:6}  {name}")
    found = findings.violations
    print("", *found[:_SHOWN], sep="\n")
    print(f"{len(found)} violations in {time.monotonic() - began:.0f}s")
    if found or given.keep:
        print(f"The logs, the evidence and Temporal's database are in {folder}")
    else:
        shutil.rmtree(folder)
    return int(bool(found))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CountermandError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
