"""`python -m countermand.testing.a2a --port 9001` serves a simulated agent until it is stopped."""

import argparse
import asyncio
import os
import signal
import sys
from typing import get_args

from countermand.model.errors import UsageError
from countermand.model.inputs.durations import seconds
from countermand.testing.a2a import Behaviour, SimulatedAgent
from countermand.testing.a2a.behaviour import OnCancel, Then
from countermand.testing.a2a.dialects import SPELLINGS


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m countermand.testing.a2a", description="Serve a simulated A2A agent."
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0, help="default: a free one")
    parser.add_argument("--dialect", choices=list(SPELLINGS), default="jsonrpc-1.0")
    parser.add_argument("--chunks", type=int, default=20, help="for each task (default: 20)")
    parser.add_argument("--pace", type=seconds, default=0.5, help="before each (default: 500ms)")
    parser.add_argument("--then", choices=get_args(Then), default="complete")
    parser.add_argument("--on-cancel", choices=get_args(OnCancel), default="stop")
    parser.add_argument(
        "--quick",
        action="append",
        default=[],
        metavar="TEXT",
        help="complete at once the tasks whose message contains TEXT",
    )
    parser.add_argument("--token-env", metavar="NAME", help="require the bearer token in $NAME")
    return parser.parse_args()


async def _serve(given: argparse.Namespace) -> None:
    token = os.environ.get(given.token_env) if given.token_env else None
    if given.token_env and not token:
        raise UsageError(f"--token-env: the variable {given.token_env} is not set; export it")
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with SimulatedAgent(
        Behaviour(chunks=given.chunks, pace=given.pace, then=given.then, on_cancel=given.on_cancel),
        when=dict.fromkeys(given.quick, Behaviour(chunks=given.chunks)),
        dialect=given.dialect,
        token=token,
        host=given.host,
        port=given.port,
    ) as agent:
        print(agent.url, flush=True)
        await stopped.wait()


if __name__ == "__main__":
    try:
        asyncio.run(_serve(_arguments()))
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
