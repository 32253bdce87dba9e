"""A deploy as the manual gives it: worker processes, our commands and Temporal's."""

import asyncio
import json
import shlex
import signal

import pytest

from countermand.ops.local_server import find_cli, local_temporal
from countermand.testing import Behaviour
from tests.support.fleet import Fleet, eventually

pytestmark = [pytest.mark.heavy, pytest.mark.rare]

V1 = """
import os, httpx
from temporalio import activity
from countermand import Undo, delegation

BUILD, BANK = "v1", os.environ["BANK_URL"]

@activity.defn
def hold(key: str) -> None:
    httpx.put(f"{BANK}/holds/{key}", json={"amount": "1"}).raise_for_status()

@activity.defn
def void(undo: Undo[str, None]) -> None:
    httpx.put(f"{BANK}/holds/{undo.input}/void").raise_for_status()
    httpx.put(f"{BANK}/letters/{undo.input}", json={"to": undo.input, "text": BUILD})

@delegation
async def trip(saga, name: str):
    await saga.step(hold, name, undo=void)
    await saga.delegate("agent", name, name=name)
"""
V2 = V1.replace('"v1"', '"v2"').replace(
    "    await saga.delegate",
    '    await saga.step(hold, f"{name}-fee", name="fee", undo=void)\n    await saga.delegate',
)
# By default Temporal looks every three minutes.
QUICK_DRAINS = [
    f'--dynamic-config-value=matching.wv.VersionDrainageStatus{name}="1s"'
    for name in ("VisibilityGracePeriod", "RefreshInterval")
]


@pytest.fixture
async def fleet(agent, bank, tmp_path):
    async with (
        local_temporal(ui_port=None, arguments=QUICK_DRAINS) as server,
        Fleet(server, tmp_path, {"agent": {"a2a": agent.url}}) as fleet,
    ):
        yield fleet


@pytest.mark.timeout(400)
async def test_a_deploy_with_runs_open_and_a_version_that_is_stopped_too_soon(
    fleet, agent, bank, tmp_path
):
    agent.behaviour = Behaviour(then="wait")
    (tmp_path / "one.py").write_text(V1)
    (tmp_path / "two.py").write_text(V2)

    async def temporal(command):
        process = await asyncio.create_subprocess_exec(
            find_cli(), *shlex.split(command), env=fleet.environment, stdout=asyncio.subprocess.PIPE
        )
        out, _ = await process.communicate()
        return process.returncode == 0 and out.decode()

    async def ours(command, code=0):
        done = await fleet.cli(*shlex.split(command), cwd=tmp_path)
        print(f"$ countermand {command}\n{done.out}{done.err}")
        assert code in (None, done.code)
        return done

    async def says(command, text):
        while text not in (done := await ours(command, None)).out:
            await asyncio.sleep(5)
        return done

    async def v1_is(status):
        described = await temporal(
            "worker deployment describe-version --deployment-name trips --build-id v1 -o json"
        )
        return json.loads(described)["drainageInfo"]["drainageStatus"] == status

    v1 = await fleet.spawn("one", "--deployment-name", "trips", "--build-id", "v1", cwd=tmp_path)
    make_current = "worker deployment set-current-version --deployment-name trips --build-id"
    await says("doctor", f"{make_current} v1")
    assert f"{make_current} v1" in (await ours("start trip --input '\"a\"' --id a")).err
    await says("show a", f"{make_current} v1")
    assert not bank.log
    await eventually(lambda: temporal(f"{make_current} v1 --yes"))
    await ours("start trip --input '\"b\"' --id b")
    await eventually(lambda: len(agent.working) == 2)

    assert (await ours("replay two --json")).json["pinned"] == 2
    assert "2 of 2 stay on the version" in (await ours("replay two")).err
    assert "Traceback" not in (await ours("replay two --id a", code=1)).err
    version = {"TEMPORAL_DEPLOYMENT_NAME": "trips", "TEMPORAL_WORKER_BUILD_ID": "v2"}
    await fleet.spawn("two", cwd=tmp_path, env=version)
    await eventually(lambda: temporal(f"{make_current} v2 --yes"))
    await says("doctor", "trips:v2 is current; trips:v1 has open pinned runs: 2")
    await ours("start trip --input '\"c\"' --id c")
    await eventually(lambda: len(agent.working) == 3)
    await ours("cancel a --wait")
    await ours("cancel c --wait")
    assert bank.states == {"a": "voided", "b": "held", "c": "voided", "c-fee": "voided"}
    assert await v1_is("draining")

    v1.send_signal(signal.SIGTERM)
    assert await v1.wait() == 0
    await says("show b", "pinned to the version trips:v1, which has no worker")
    await ours("doctor", code=1)
    await ours("resume b")
    await eventually(lambda: "b-fee" in bank.states and agent.working)
    await eventually(lambda: v1_is("drained"))
    await ours("cancel b-resumed --wait")
    await ours("doctor")
    assert bank.balance == 0 and not agent.working and bank.requests.count(("hold", "b")) == 1
    voided_by = {key: letter["text"] for key, letter in bank.letters.items()}
    assert voided_by == {"a": "v1", "b": "v2", "b-fee": "v2", "c": "v2", "c-fee": "v2"}
