"""What the worker and the client of 0.2.0 stored can be kept, undone and resumed by today's."""

import asyncio
import os
import sys

import pytest

from tests.after_stop.script import asking, effects
from tests.support.fleet import ROOT
from tests.upgrades import left_settled, releases

pytestmark = pytest.mark.heavy


async def leave_settled(fleet, code):
    old = {"PYTHONPATH": f"{code}{os.pathsep}{ROOT}"}
    worker = await fleet.spawn(left_settled.__name__, "--drain", "0.5", cwd=code, env=old)
    starter = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", left_settled.__name__, fleet.queue),
        cwd=code,
        env=fleet.environment | old,
        stdout=asyncio.subprocess.PIPE,
    )
    assert (await starter.communicate())[0].decode().startswith(str(code))
    worker.terminate()
    await worker.wait()
    client = await fleet.client()
    return {order: client.run(f"{fleet.queue}-{order}") for order in left_settled.ORDERS}


async def test_runs_of_0_2_are_undone_resumed_and_kept(fleet, agent, bank, tmp_path):
    runs = await leave_settled(fleet, releases.extract("0.2.0", tmp_path / "release"))
    await fleet.serve(left_settled)
    bank.requests.clear()

    def asked():
        """What the bank has been sent since the last look."""
        requests, bank.requests = bank.requests, []
        return [
            f"recall {bank.letters[key]['to']}"
            if kind == "letter"
            else f"{kind} {key.split('@')[0]}"
            for kind, key in requests
        ]

    undone = await runs["completed"].undo()
    assert asked() == [
        *("void completed-last", "void completed-adopted"),
        *("recall completed-task", "void completed-step"),
    ]
    assert (undone.state, undone.clean) == ("completed", True)
    assert effects(undone)["own/hold"] == "kept" and "not adopted" in undone.warnings[-1]

    undone = await runs["mended"].undo()
    assert undone.clean and set(effects(undone).values()) == {"undone"}
    assert asked() == ["void mended-step"]

    resumed = await asking(await runs["canceled"].resume())
    await resumed.answer("yes")
    outcome = await resumed.outcome()
    assert asked() == ["hold canceled-step"]
    assert [step.name for step in outcome.steps if step.reused] == ["plain", "mail"]
    assert f"canceled-mail@{outcome.result[1]}" in bank.amounts

    await runs["open"].cancel(keep=["step", "task", "adopted"])
    assert (await runs["open"].outcome()).clean and asked() == ["void open-last"]
    resumed = await asking(await runs["open"].resume())
    assert asked() == ["hold open-last"] and len(agent.tasks) == 2
    await resumed.cancel()
    assert (await resumed.outcome()).clean
    assert asked() == ["void open-last", "void open-adopted", "recall open-task", "void open-step"]

    standing = {key.split("@")[0] for key, state in bank.states.items() if state == "held"}
    assert standing == {"canceled-plain", "canceled-mail", "canceled-step", "completed-own"}
    assert bank.states.keys() == bank.amounts.keys(), "an undo named what was never booked"
