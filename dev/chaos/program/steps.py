"""The steps and undos. They act on the bank, or work for a time under the work log's eyes."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import httpx
from temporalio import activity

import countermand
from activities.trip import put
from countermand import NoEffect, Undo, step_key
from dev.chaos.program.node import Node

ATTEMPT = 5
"""Seconds for one attempt at a step or an undo."""
_DAEMON = """
import os, socket, sys
log = socket.create_connection(("127.0.0.1", int(os.environ["WORK_LOG_PORT"])))
log.sendall(f"{sys.argv[1]} inf\\n".encode())
log.recv(1)
if os.fork() == 0:
    os.setsid()
    os.closerange(0, 3)
    while log.recv(99):
        pass
"""


def _key(mark: str, step: str) -> str:
    return quote(f"{mark}@{step}", safe="")


async def _put(path: str, mark: str, step: str) -> None:
    reply = await put(path.format(_key(mark, step)), {"amount": "1"})
    reply.raise_for_status()


@activity.defn
async def hold(node: Node) -> str:
    if node.kind == "declined-hold" and activity.info().attempt > 1:
        raise NoEffect("the card was declined")
    await _put("holds/{}", node.mark, step_key())
    if node.kind == "declined-hold":
        raise ConnectionError("the reply was lost")
    return node.label.ljust(200_000 * (node.kind == "bulky-hold"))


@activity.defn
async def void(undo: Undo[Node, str]) -> None:
    await _put("holds/{}/void", undo.input.mark, undo.step_key)


@activity.defn
def post(node: Node) -> str:
    """Its first attempt blocks past its time-out and then writes, where no tombstone stops it."""
    url = f"{os.environ['BANK_URL']}/posts/{_key(node.mark, step_key())}"
    try:
        if activity.info().attempt == 1:
            thread(node)
    finally:
        httpx.put(url, trust_env=False, verify=False).raise_for_status()
    return node.label


@activity.defn
async def retract(undo: Undo[Node, str]) -> None:
    await _put("posts/{}/retract", undo.input.mark, undo.step_key)


@activity.defn
async def write(node: Node) -> None:
    await _put("letters/{}", node.label, step_key())


@activity.defn
async def recall(undo: Undo[Any, Any]) -> None:
    message = undo.input if isinstance(undo.input, str) else undo.input["arguments"]["order"]
    await _put("letters/{}", message.split()[0], undo.step_key)


def _address() -> tuple[str, int]:
    return "127.0.0.1", int(os.environ["WORK_LOG_PORT"])


async def work_for(*order: object, on_word: Callable[[str], object] = len) -> None:
    reader, writer = await asyncio.open_connection(*_address())
    with contextlib.closing(writer):
        writer.write(f"{' '.join(map(str, order))}\n".encode())
        async for word in reader:
            on_word(word.decode())


@activity.defn
async def work(node: Node) -> None:
    """It does not heartbeat, so no cancel reaches it."""
    await work_for(node.label, node.seconds)


@activity.defn
async def turn(node: Node) -> None:
    """A turn of a model, which streams and spends."""
    step = countermand.current_step()

    def on_word(word: str) -> None:
        step.emit("result", word)
        step.spend(tokens=10)

    await work_for(node.label, node.seconds, on_word=on_word)


def block_for(mark: str, seconds: float) -> None:
    with socket.create_connection(_address()) as log:
        log.sendall(f"{mark} {seconds} {os.getpid()}\n".encode())
        log.recv(1_000_000, socket.MSG_WAITALL)


@activity.defn
def thread(node: Node) -> None:
    block_for(node.label, node.seconds)


@activity.defn
async def command(node: Node) -> None:
    """Run a program that leaves a daemon behind."""
    await countermand.run_command([sys.executable, "-S", "-c", _DAEMON, node.label])
