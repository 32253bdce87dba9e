"""`python -m dev.fuzz`, which is `make fuzz`."""

import argparse
import asyncio
import resource
import signal
import sys
import tempfile
import time
import traceback
from random import Random

from countermand.worker import logs
from dev.fuzz import mutations
from dev.fuzz.targets import TARGETS

SECONDS = 2
SECONDS_A_MEGABYTE = {"config": 100, "job": 100}
"""For one case, of this process's CPU. YAML is parsed in Python; the others get a tenth."""
MEGABYTES = 500
_SHOWN = 5


class TooSlow(KeyboardInterrupt):
    """No `except Exception`, and no asyncio task, holds one of these back."""


def _too_slow(*_):
    raise TooSlow("it passed its cap on time")


def _megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def _fuzz(runner, name, seed, cases):
    """Gives how many cases broke the parser."""
    target = TARGETS[name]()
    samples, feed = runner.run(target.__aenter__())
    taken, broken, slowest, ceiling = 0, 0, 0, _megabytes() + MEGABYTES
    for number in range(cases):
        content, began = mutations.case(samples, Random(f"{seed}/{number}")), time.process_time()
        cap = SECONDS + SECONDS_A_MEGABYTE.get(name, 10) * len(content) / 1e6
        try:
            signal.setitimer(signal.ITIMER_PROF, cap)
            taken += runner.run(feed(content))
            signal.setitimer(signal.ITIMER_PROF, 0)
            if _megabytes() > ceiling:
                ceiling = _megabytes()
                raise MemoryError("it passed its cap on memory")
        except (Exception, TooSlow):
            signal.setitimer(signal.ITIMER_PROF, 0)
            if (broken := broken + 1) <= _SHOWN:
                _report(name, number, content)
        slowest = max(slowest, time.process_time() - began)
    runner.run(target.__aexit__(None, None, None))
    print(f"{name:15} {cases} cases, {taken} taken, {broken} broke it; slowest {slowest:.2f} s")
    return broken + (not 0 < taken < cases)  # The cases must fall on both sides.


def _report(name, number, content):
    with tempfile.NamedTemporaryFile(prefix=f"fuzz-{name}-{number}-", delete=False) as kept:
        kept.write(content)
    print(f"\n{kept.name} breaks it:\n{traceback.format_exc(limit=-3)[-1500:]}")


def main():
    parser = argparse.ArgumentParser(
        "python -m dev.fuzz", description=sys.modules["dev.fuzz"].__doc__
    )
    parser.add_argument("--only", choices=TARGETS, action="append")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cases", type=int, default=10_000, help="for each target")
    given = parser.parse_args()
    logs.configure(level="error")
    signal.signal(signal.SIGPROF, _too_slow)
    with asyncio.Runner() as runner:
        broken = [_fuzz(runner, name, given.seed, given.cases) for name in given.only or TARGETS]
    return int(any(broken))


if __name__ == "__main__":
    sys.exit(main())
