"""`countermand acp` as the agent of clients that are written on the official SDKs."""

import asyncio
import json
import os
import sys

import pytest

from countermand import Part, Saga, delegation
from countermand.testing import Behaviour, SimulatedAgent, local_temporal
from dev.interop.environments import QUIET
from tests.support.fleet import ROOT, Fleet
from tests.support.steps import ask, book, do  # noqa: F401


@delegation
async def visit(saga: Saga, act: str) -> str:
    await do(saga, act)
    saga.progress("on my way")
    saga.emit("map", Part.file(b"not really a picture", "map.png", "image/png"))
    await ask(saga, "guide")
    await saga.approve("Go in?")
    return f"welcome {await saga.ask('Your name?')}"


@pytest.fixture(scope="session")
async def temporal():
    async with local_temporal(ui_port=None) as server:
        yield server


@pytest.fixture
async def fleet(temporal, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "COUNTERMAND_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", os.devnull)
    async with (
        SimulatedAgent(Behaviour(progress="looking")) as agent,
        Fleet(temporal, tmp_path, {"agent": {"a2a": agent.url}}) as fleet,
    ):
        await fleet.serve(visit)
        yield fleet


async def test_a_client_finishes_one_turn_and_cancels_three(peer, version, tap, fleet, book):  # noqa: F811
    agent = [sys.executable, "-m", "countermand", "acp", "dev.interop.acp.test_sdk_clients:visit"]
    client = await asyncio.create_subprocess_exec(
        *peer("client"),
        *tap.around(agent),
        cwd=ROOT,
        env=fleet.environment | QUIET,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        out, err = await asyncio.wait_for(client.communicate(), 120)
    finally:
        if client.returncode is None:
            client.kill()
    assert (client.returncode, err.decode()) == (0, "")
    seen = json.loads(out)
    held = [-32800] if version == 2 else []
    assert seen["endings"] == ["end_turn", "cancelled", *held, "cancelled", "cancelled"]
    assert "chunk 3" in seen["text"] and "welcome Ada" in seen["text"]
    undone = [sign + act for act in ("cancel", "withdraw", "close") for sign in "+-"]
    assert book.log == ["+finish", *undone]
    tap.validate("agent", version)
