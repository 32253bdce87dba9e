"""`python -m dev.chaos`, which is `make chaos`."""

import argparse
import asyncio
import gc
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from countermand import CountermandError
from countermand.worker import logs
from dev.chaos.bugs import BUGS
from dev.chaos.conductor import AT_ONCE, Findings, Piece, conduct
from dev.chaos.faults import faketime
from dev.chaos.plans import HTTP_CALLS, RESETS, SEQUELS
from dev.chaos.program.node import FRAMEWORKS

_SHOWN = 30


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m dev.chaos", description=sys.modules["dev.chaos"].__doc__
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="80 runs, one fault of each kind, one framework, no upgrade",
    )
    parser.add_argument("--seed", type=int, default=1, help="fixes the plans and the faults")
    parser.add_argument("--runs", type=int, help="in each piece (default: 1000)")
    parser.add_argument("--faults", type=int, help="in each piece (default: a tenth of the runs)")
    parser.add_argument(
        "--pieces", type=int, default=1, help="each has a new fleet, and the next seed"
    )
    parser.add_argument("--resets", type=float, default=RESETS, help="the share of runs to reset")
    parser.add_argument(
        "--sequels",
        type=float,
        default=SEQUELS,
        help="the share, of the runs that can be, to keep, undo or resume",
    )
    parser.add_argument(
        "--folder", action="store_true", help="share a folder as the store, and break that too"
    )
    parser.add_argument(
        "--frameworks", nargs="*", choices=FRAMEWORKS, help="whose loops to run (default: all)"
    )
    parser.add_argument(
        "--agents", type=float, default=1, help="draw agents and loops with this times their weight"
    )
    parser.add_argument(
        "--http-calls",
        type=float,
        default=HTTP_CALLS,
        help="the share, of the tasks that would go well, to make MCP calls over HTTP",
    )
    parser.add_argument(
        "--at-once", type=int, default=AT_ONCE, help="runs; give fewer on a busy machine"
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument(
        "--bug",
        choices=BUGS,
        metavar="NAME",
        help=f"put this in the workers, to see the checker fail: {', '.join(BUGS)}",
    )
    parser.add_argument("--keep", action="store_true", help="keep the evidence even if all is well")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the findings as JSON")
    given = parser.parse_args()
    if given.runs is None:
        given.runs = 8 if given.bug else 80 if given.quick else 1000
    if given.frameworks is None:  # Each one slows every start of a worker.
        given.frameworks = () if given.bug else FRAMEWORKS[:1] if given.quick else FRAMEWORKS
    if given.faults is None:
        given.faults = 14 if given.quick else given.runs // 10
    if min(given.runs, given.workers, given.pieces, given.at_once) < 1 or given.faults < 0:
        parser.error("give at least one run, piece and worker, and no fewer than 0 faults")
    return given


def main() -> int:
    given, began, findings = _arguments(), time.monotonic(), Findings()
    logs.configure(level="critical")
    faketime()
    # Collecting garbage is otherwise a large part of what this process, and Temporal, do.
    os.environ.setdefault("GOGC", "400")
    gc.set_threshold(50_000)

    def say(line: str) -> None:
        print(f"{time.monotonic() - began:5.0f}s  {line}", flush=True)

    for seed in range(given.seed, given.seed + given.pieces):
        upgrade, before = not (given.quick or given.bug), len(findings.violations)
        piece = Piece(
            seed,
            given.runs,
            given.faults,
            given.workers,
            upgrade,
            given.bug,
            given.resets,
            given.folder,
            tuple(given.frameworks),
            given.agents,
            given.sequels,
            given.http_calls,
            given.at_once,
        )
        folder = Path(tempfile.mkdtemp(prefix="countermand-chaos-"))
        say(f"seed {seed}: {piece.runs} runs, {piece.faults} faults, in {folder}")
        asyncio.run(conduct(piece, folder, findings, say))
        for violation in (found := findings.violations[before:])[:_SHOWN]:
            say(violation)
        if found or given.keep:
            say(f"{len(found)} violations; the logs, the evidence and Temporal's database are kept")
        else:
            shutil.rmtree(folder)
    if given.save:
        given.save.write_text(findings.model_dump_json())
    print(findings.summary())
    print(f"\n{len(findings.violations)} violations in {time.monotonic() - began:.0f}s")
    return int(bool(findings.violations))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CountermandError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
