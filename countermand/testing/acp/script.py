"""The steps that the simulated agent can perform in a turn, each written `name` or `name:value`."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from countermand.testing.acp.peer import CANCEL_MANNERS, Json, Peer

Step = Callable[[Peer, str], Awaitable[str | None]]
"""Gives a stop reason to end the turn, or None to go on."""

STEPS: dict[str, Step] = {}

_OPTIONS = [
    {"optionId": "always", "name": "Always allow", "kind": "allow_always"},
    {"optionId": "yes", "name": "Allow", "kind": "allow_once"},
    {"optionId": "no", "name": "Reject", "kind": "reject_once"},
]

# Forks twice into a session of its own and ignores SIGTERM, as a careless daemon does.
_WRITER = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.setsid()
if pid := os.fork():
    os.write(int(sys.argv[2]), str(pid).encode())
    os._exit(0)
os.close(int(sys.argv[2]))
for _ in range(60_000):
    os.makedirs(os.path.dirname(sys.argv[1]), exist_ok=True)
    with open(sys.argv[1], "a") as file:
        file.write("still here\\n")
    time.sleep(0.01)
"""


def parse(words: Iterable[str]) -> list[tuple[str, str]]:
    steps = [(name, value) for name, _, value in (word.partition(":") for word in words)]
    for name, _ in steps:
        if name not in STEPS:
            raise ValueError(f"there is no step {name!r}; the steps are {', '.join(STEPS)}")
    return steps


async def perform(peer: Peer, steps: list[tuple[str, str]]) -> str:
    for name, value in steps:
        peer.log("step", name=name)
        if (reason := await STEPS[name](peer, value)) is not None:
            return reason
        await asyncio.sleep(0)
    return "end_turn"


def _step(function: Step) -> Step:
    STEPS[function.__name__.strip("_").replace("_", "-")] = function
    return function


@_step
async def _say(peer: Peer, text: str) -> None:
    """say:TEXT          send a chunk of its message"""
    peer.update("agent_message_chunk", messageId="reply", content={"type": "text", "text": text})


@_step
async def _echo(peer: Peer, _: str) -> None:
    """echo              say the prompt"""
    await _say(peer, peer.prompt)


@_step
async def _warn(peer: Peer, text: str) -> None:
    """warn:TEXT         send a notice; to a client that takes none, say it"""
    if peer.version == 2 or peer.takes_notices:
        peer.update("notice", severity="warning", title=text)
    else:
        await _say(peer, text)


@_step
async def _obey(peer: Peer, _: str) -> str:
    """obey              perform the steps in the prompt, one a line"""
    return await perform(peer, parse(peer.prompt.splitlines()))


@_step
async def _reveal(peer: Peer, name: str) -> None:
    """reveal:NAME       say an environment variable, and print it on stderr"""
    print(os.environ.get(name, ""), file=sys.stderr, flush=True)
    await _say(peer, os.environ.get(name, ""))


@_step
async def _write(peer: Peer, value: str) -> None:
    """write:PATH=TEXT   write a file, as a tool call with a diff"""
    name, _, text = value.partition("=")
    path, id = Path(name).absolute(), f"call-{next(peer.numbers)}"
    old = path.read_text() if path.exists() else None
    start = "tool_call" if peer.version == 1 else "tool_call_update"
    peer.update(start, toolCallId=id, title=f"Write {name}", kind="edit", status="in_progress")
    path.write_text(text)
    diff: Json = {"path": str(path), "oldText": old, "newText": text}
    if peer.version == 2:
        diff = {"changes": [{"operation": "add" if old is None else "modify", "path": str(path)}]}
    content = [{"type": "diff", **diff}]
    peer.update("tool_call_update", toolCallId=id, status="completed", content=content)


@_step
async def _cost(peer: Peer, usd: str) -> None:
    """cost:USD          report the running cost; the turn's tokens are then 1,000 by default"""
    peer.tokens = peer.tokens or 1000
    cost = {"amount": float(usd), "currency": "USD"}
    peer.update("usage_update", used=1000, size=100_000, cost=cost)


@_step
async def _context(peer: Peer, tokens: str) -> None:
    """context:TOKENS    report the size of its context"""
    peer.update("usage_update", used=int(tokens), size=1_000_000)


@_step
async def _tokens(peer: Peer, total: str) -> None:
    """tokens:TOTAL      give this many tokens as spent, when the turn ends"""
    peer.tokens = int(total)


@_step
async def _update(peer: Peer, text: str) -> None:
    """update:JSON       send any session update"""
    update = json.loads(text)
    peer.update(update.pop("sessionUpdate"), **update)


def _permission(peer: Peer, title: str) -> tuple[str, Awaitable[Json]]:
    title = title or "Run the tool"
    call = {"toolCallId": f"call-{next(peer.numbers)}", "title": title}
    about: Json = {"toolCall": call}
    if peer.version == 2:
        about = {"title": title, "subject": {"type": "tool_call", "toolCall": call}}
    return peer.request("session/request_permission", options=_OPTIONS, **about)


@_step
async def _ask(peer: Peer, title: str) -> None:
    """ask:TITLE         request permission, wait, and say which option was chosen"""
    outcome = (await _permission(peer, title)[1]).get("result", {}).get("outcome", {})
    await _say(peer, f"[{outcome.get('optionId', 'cancelled')}]")


@_step
async def _ask_aside(peer: Peer, title: str) -> None:
    """ask-aside:TITLE   request permission, and go on without the answer"""
    _permission(peer, title)


@_step
async def _withdraw(peer: Peer, path: str) -> None:
    """withdraw:PATH     request permission, and take the request back once PATH exists"""
    id, response = _permission(peer, "Do something else")
    await _wait(peer, path)
    peer.send(method="$/cancel_request", params={"requestId": id})
    await response


@_step
async def _elicit(peer: Peer, properties: str) -> None:
    """elicit:JSON       show a form with these properties, and say the response"""
    form = json.loads(properties or '{"name": {"type": "string"}}')
    schema = {"type": "object", "properties": form, "required": list(form)}
    _, response = peer.request(
        "elicitation/create", mode="form", message="Fill this in.", requestedSchema=schema
    )
    await _say(peer, json.dumps((await response).get("result")))


@_step
async def _sleep(peer: Peer, seconds: str) -> None:
    """sleep:SECONDS     work for a while"""
    await asyncio.sleep(float(seconds))


@_step
async def _wait(peer: Peer, path: str) -> None:
    """wait:PATH         work until PATH exists"""
    while not os.path.exists(path):
        await asyncio.sleep(0.01)


@_step
async def _hang(peer: Peer, _: str) -> None:
    """hang              work until stopped"""
    await asyncio.Event().wait()


@_step
async def _daemon(peer: Peer, path: str) -> None:
    """daemon:PATH       leave a process that holds the pipes and appends to PATH for 10 minutes"""
    read, write = os.pipe()
    command = [sys.executable, "-I", "-S", "-c", _WRITER, os.path.abspath(path), str(write)]
    subprocess.run(command, pass_fds=[write], check=True)
    peer.log("spawned", pid=int(os.read(read, 32)))
    os.close(read)
    os.close(write)
    await _wait(peer, path)


@_step
async def _flood(peer: Peer, size: str) -> None:
    """flood:BYTES       write this much to stderr"""
    print("x" * int(size), file=sys.stderr, flush=True)


@_step
async def _print(peer: Peer, line: str) -> None:
    """print:LINE        write a raw line to stdout"""
    peer.print(line)


@_step
async def _crash(peer: Peer, words: str) -> None:
    """crash:TEXT        print this on stderr, and exit with status 3"""
    print(words, file=sys.stderr, flush=True)
    os._exit(3)


@_step
async def _on_cancel(peer: Peer, manner: str) -> None:
    """on-cancel:MANNER  change --on-cancel"""
    if manner not in CANCEL_MANNERS:
        raise ValueError(f"on-cancel takes one of {', '.join(CANCEL_MANNERS)}")
    peer.on_cancel = manner


@_step
async def _report(peer: Peer, reason: str) -> None:
    """report:REASON     report a stop reason, and go on"""
    peer.end(reason)


@_step
async def _end(peer: Peer, _: str) -> None:
    """end               end the turn, and perform the remaining steps late"""
    peer.end("end_turn")
    peer.ended = True


@_step
async def _stop(peer: Peer, reason: str) -> str:
    """stop:REASON       end the turn with this stop reason, or with the error -32800"""
    return reason
