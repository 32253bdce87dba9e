"""Runs that a release's own worker and client left open settle under today's."""

import asyncio
import os
import sys

import pytest

from countermand.model import names
from countermand.testing import Behaviour
from dev.demos.bank import Fault
from tests.support.fleet import ROOT, effects, eventually, shown, swept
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
    await swept(await fleet.client())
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


def hurry(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


async def test_the_watches_of_a_killed_worker_of_0_2_go_on(fleet, agent, bank, tmp_path):
    """It gave them a time-out of 15 minutes, and left it to a workflow to notice its death."""
    code = releases.extract("0.2.0", tmp_path / "release")
    hurry(code / "countermand/worker/leases.py", "AFTER = 5.0", "AFTER = 0.0")
    hurry(code / "countermand/worker/leases.py", "HEARTBEAT = 6.0", "HEARTBEAT = 0.2")
    hurry(code / "countermand/saga/liveness.py", "seconds=18", "seconds=3")
    agent.behaviour = Behaviour(then="wait")
    old = {"PYTHONPATH": f"{code}{os.pathsep}{ROOT}"}
    worker = await fleet.spawn(left_open.__name__, cwd=code, env=old)
    runs = [await fleet.start("order", end) for end in ("completed", "undoing")]
    temporal = (await fleet.client()).temporal

    async def have_long_time_outs():
        described = [await (await fleet.handle(run)).describe() for run in runs]
        pending = [each for run in described for each in run.raw_description.pending_activities]
        return [each.activity_options.heartbeat_timeout.seconds for each in pending] == [900] * 2

    async def open_liveness():
        query = f"TaskQueue = '{names.control_queue(fleet.queue)}' AND ExecutionStatus = 'Running'"
        found = temporal.list_workflows(f"{query} AND WorkflowType = '{names.LIVENESS}'")
        return [each.id async for each in found]

    await eventually(have_long_time_outs)
    liveness = await eventually(open_liveness)
    worker.kill()
    await worker.wait()

    await fleet.serve(left_open)
    await runs[1].cancel()
    agent.release("completed")
    outcomes = [await run.outcome() for run in runs]
    assert [(each.state, each.clean) for each in outcomes] == [
        ("completed", True),
        ("canceled", True),
    ]
    assert not agent.working and len(agent.tasks) == 2 and bank.balance == 1
    for id in liveness:
        await temporal.get_workflow_handle(id).result()
