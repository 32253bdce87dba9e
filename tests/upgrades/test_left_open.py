"""Runs that a release's own worker and client left open settle under today's."""

import asyncio
import os
import sys

import pytest

from countermand.testing import Behaviour
from dev.demos.bank import Fault
from tests.support.fleet import ROOT, effects, eventually, shown
from tests.upgrades import left_open, releases
from tests.upgrades.left_open import ENDS, LARGE

pytestmark = pytest.mark.heavy


async def leave_open(fleet, agent, bank, code):
    """Bring each run to where it waits, with the release in `code`, and stop its worker."""
    old = {"PYTHONPATH": f"{code}{os.pathsep}{ROOT}"}
    worker = await fleet.spawn(left_open.__name__, "--drain", "0.5", cwd=code, env=old)
    starter = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", left_open.__name__, fleet.queue),
        cwd=code,
        env=fleet.environment | old,
        stdout=asyncio.subprocess.PIPE,
    )
    assert (await starter.communicate())[0].decode().startswith(str(code))
    client = await fleet.client()
    runs = {end: client.run(f"{fleet.queue}-{end}") for end in ENDS}
    for run in runs.values():
        await shown(run, lambda outcome: outcome.artifacts or outcome.questions)

    bank.faults["void"] = Fault(refuse=True)
    await (await fleet.handle(runs["unclean"])).cancel()
    assert effects(await runs["unclean"].outcome()) == {"card": "undo-failed"}
    await (await fleet.handle(runs["undoing"])).cancel()
    await eventually(lambda: ("void", "undoing") in bank.requests)
    await (await fleet.handle(runs["terminated"])).terminate()
    worker.terminate()
    await worker.wait()
    bank.faults.clear()
    assert bank.balance == len(ENDS) + 1
    return runs


@pytest.mark.parametrize("version", releases.COMMITS)
async def test_what_a_release_left_open_settles(fleet, agent, bank, tmp_path, monkeypatch, version):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    del fleet.config["store"]
    agent.behaviour = Behaviour(then="wait")
    runs = await leave_open(fleet, agent, bank, releases.extract(version, tmp_path / "release"))
    in_folder = [path for path in tmp_path.glob("data/countermand/store/??/*") if path.is_file()]
    assert any(path.stat().st_size >= LARGE for path in in_folder)

    await fleet.serve(left_open)
    agent.release("completed")
    agent.release("canceled")
    await runs["asking"].answer("yes")
    await agent.wait_for("replied", containing="encore")
    await runs["canceled"].cancel()
    await eventually((await fleet.client()).sweep)
    await runs["unclean"].retry()

    outcomes = {end: await shown(run, lambda outcome: outcome.clean) for end, run in runs.items()}
    for end in ("completed", "asking"):
        assert (await runs[end].outcome()).result == 2 * end.ljust(LARGE, ".")
    assert {end: outcome.state for end, outcome in outcomes.items()} == {
        **dict.fromkeys(("canceled", "undoing", "unclean"), "canceled"),
        **dict.fromkeys(("completed", "asking"), "completed"),
        "terminated": "failed",
    }
    standing = {ref for ref, state in bank.states.items() if state == "held"}
    # The child that the release started keeps the rule that it was started under.
    assert standing == {"completed", "asking", "earlier-child"}
    assert bank.states.keys() == bank.amounts.keys(), "an undo named what was never booked"
    assert not agent.working and len(agent.tasks) == len(ENDS)
