"""The command line of the simulated ACP agent."""

import argparse
import asyncio
import os

from countermand.testing.acp.peer import CANCEL_MANNERS, Peer
from countermand.testing.acp.script import STEPS, parse, perform

_SWITCHES = {
    "stubborn": "ignore SIGTERM and the end of input",
    "finish-when-killed": "answer SIGTERM or the end of input with a normal finish",
    "durable": "say that its work goes on without its process, as `countermand acp` does",
    "mute": "never answer initialize",
    "needs-login": "refuse session/new, and offer only a login in a browser, which never ends",
    "no-http-mcp": "take no MCP server over HTTP",
    "no-close": "do not offer session/close (version 1)",
    "refuse-newer": "refuse an offer of version 2 in place of answering 1",
    "repeat-version": "claim whichever version is offered, and speak 1",
    "hold-prompt": "do not insert the prompt until it is cancelled as a request (version 2)",
    "insert-late": "insert the prompt only after a cancel, and miss that cancel (version 2)",
    "reply-last": "answer the prompt only after the turn has ended (version 2)",
    "no-echo": "do not echo the prompt (version 2)",
    "warm-up": "report other work, and its end, before inserting the prompt (version 2)",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m countermand.testing.acp",
        description="A simulated ACP agent on stdio. For each prompt it performs the steps.",
        epilog="steps:\n" + "\n".join(f"  {step.__doc__}" for step in STEPS.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("steps", nargs="*", default=["echo"], metavar="STEP")
    parser.add_argument("--log", help="append what it hears, says and does here, as JSON Lines")
    parser.add_argument("--version", type=int, choices=[1, 2], help="speak only this version")
    parser.add_argument(
        "--on-cancel",
        choices=CANCEL_MANNERS,
        default="confirm",
        help="; ".join(f"{name}: {what}" for name, what in CANCEL_MANNERS.items()),
    )
    parser.add_argument(
        "--needs-key",
        metavar="VARIABLE",
        help="refuse session/new until it is told to authenticate with the API key in VARIABLE",
    )
    parser.add_argument(
        "--reopen",
        choices=["load", "load-late", "resume"],
        help="go on with a session that is in its log, and replay it before or after the reply, "
        "or not at all",
    )
    parser.add_argument("--banner", metavar="LINE", help="print this on stdout as it starts")
    parser.add_argument(
        "--set-up", type=float, default=0, metavar="SECONDS", help="then be silent for so long"
    )
    parser.add_argument(
        "--noise", default="", metavar="TEXT", help="print this before each message, on its line"
    )
    for name, what in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=what)
    options = parser.parse_intermixed_args()
    try:
        steps = parse(options.steps)
    except ValueError as error:
        parser.error(str(error))
    asyncio.new_event_loop().run_until_complete(
        Peer(options, lambda peer: perform(peer, steps)).serve()
    )
    # The thread that reads standard input cannot be joined.
    os._exit(0)


if __name__ == "__main__":
    main()
