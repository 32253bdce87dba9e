import argparse
import asyncio
import contextlib
import json
import resource
import sys
import tempfile
from pathlib import Path

from countermand.ops.local_server import find_cli, free_port
from countermand.testing import SimulatedAgent, local_temporal
from dev import worker_commands
from dev.benchmarks import (
    after_stop,
    chats,
    frameworks,
    long_runs,
    mcp_first_call,
    own_network,
    replays,
    report,
    restarts,
    trials,
)
from dev.benchmarks.contenders import OURS, RESTATE, SHORT_NAMES, Arena
from dev.benchmarks.rivals import Missing, restate_server
from dev.benchmarks.shapes import SHAPES

PARTS = (
    *("latency", "frameworks", "idle", "slots", "kill", "throughput"),
    *("effects", "resume", "scale", "bulk", "actions", "waiting", "mcp", "start-up"),
    *("restart", "replay", "loops", "chats"),
)


async def measure(part: str, given: argparse.Namespace) -> trials.Figures:
    """Each part has a new server, which all its contenders share."""
    if part == "start-up":
        return trials.start_up()
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = ["--metrics-port", str(port := free_port())]
        options += worker_commands.arguments(on=part == "latency")
        server = await stack.enter_async_context(local_temporal(ui_port=None, arguments=options))
        agent = await stack.enter_async_context(SimulatedAgent())
        arena = Arena(
            await server.connect(),
            server.pid,
            f"http://127.0.0.1:{port}/metrics",
            agent,
            folder,
            stack,
        )
        names = [OURS, *(name for short, name in SHORT_NAMES.items() if short in given.against)]
        return await {
            "latency": lambda: trials.latency(arena, names, given.rounds, given.shape),
            "frameworks": lambda: frameworks.model_closed(arena, given.rounds),
            "idle": lambda: trials.idle(arena),
            "slots": lambda: trials.full_slots(arena, given.rounds),
            "kill": lambda: trials.after_a_kill(arena, 5),
            "throughput": lambda: trials.throughput(arena, 3),
            "effects": lambda: trials.effect_calls(arena, given.rounds, given.calls),
            "resume": lambda: after_stop.resume_and_undo(arena, given.steps),
            "loops": lambda: long_runs.loops(arena, given.turns or [50, 500], given.framework),
            "chats": lambda: chats.chats(arena, (given.turns or [200])[0], given.framework),
            "restart": lambda: restarts.first_undo(arena, 2 * given.steps),
            "replay": lambda: replays.cpu_of_replay(arena, given.steps),
            "scale": lambda: trials.scale(arena),
            "bulk": lambda: trials.bulk(arena),
            "mcp": lambda: mcp_first_call.first_call(arena, given.rounds),
            "waiting": lambda: trials.waiting(arena),
            "actions": lambda: trials.actions(arena),
        }[part]()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dev.benchmarks")
    parser.add_argument("--only", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--shape", default="", help="only the shapes with this in their name")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--calls", type=int, default=50, help="in each run of `effects`")
    parser.add_argument(
        "--steps", type=int, default=1000, help="in `resume` and `replay`; `restart` has twice it"
    )
    parser.add_argument("--turns", type=int, action="append", help="of `loops`; default: 50, 500")
    parser.add_argument("--framework", default="", help="only the `loops` with this in their name")
    parser.add_argument(
        "--against", nargs="+", choices=SHORT_NAMES, default=SHORT_NAMES, help="of `latency`"
    )
    parser.add_argument("--chart", type=Path, default=Path(".countermand/latency.svg"))
    given = parser.parse_args()
    if not any(given.shape in shape for shape in SHAPES):
        parser.error(f"--shape must be part of one of: {', '.join(SHAPES)}")
    uninstalled = {}
    if "latency" in (given.only or PARTS) and "restate" in given.against:
        find_cli()  # Nothing can be downloaded afterwards.
        try:
            restate_server.installed()
        except Missing as why:
            uninstalled = {RESTATE: " ".join(str(why).split())}
            given.against = [each for each in given.against if each != "restate"]
        else:
            own_network.enter()
    most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] % 2**63, 65536)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    figures = {}
    for part in given.only or PARTS:
        figures[part] = asyncio.run(measure(part, given))
        print(f"measured {part}: {json.dumps(figures[part])}", file=sys.stderr, flush=True)
        if part == "latency":
            figures[part]["missing"] |= uninstalled
            print(report.latency(figures[part]), flush=True)
            given.chart.parent.mkdir(parents=True, exist_ok=True)
            report.chart(figures[part], given.chart)
            print(f"The chart is in {given.chart}.\n", file=sys.stderr, flush=True)
    print(report.others(figures))


main()
