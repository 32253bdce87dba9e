"""ACP agents under real workers: the whole way from a client's call to the agent's own log."""

import asyncio
import signal

import pytest

from countermand import TooLate
from countermand.agents.acp import turn
from countermand.model import names
from countermand.testing import SimulatedACPAgent
from countermand.worker.serve import running
from countermand.worker.tasks import watches
from tests.agents.acp.plays import Job, coding, contest
from tests.support.fleet import effects, eventually, shown, stops

pytestmark = pytest.mark.heavy

PLAYS = "tests.agents.acp.plays"


@pytest.fixture
def hire(fleet, tmp_path):
    def hire(*arguments, **settings):
        coder = SimulatedACPAgent(tmp_path / "coder.log", *arguments)
        fleet.config["agents"]["coder"] = {"acp": coder.command, "cancel_timeout": 60, **settings}
        return coder

    return hire


def tidied(folder):
    """For each time that the undo ran, the agent's processes that were alive."""
    return (folder / "tidied").read_text().splitlines()


async def test_a_cancel_reaches_the_worker_that_owns_the_process(fleet, hire, tmp_path):
    coder = hire("say:half", "cost:0.25", "daemon:scribbles", "hang")
    run = await fleet.start(coding, Job(folder=tmp_path, pin=True), grace=120)
    await coder.reached("hang")
    await shown(run, lambda outcome: outcome.artifacts)
    await fleet.serve(coding)  # This one could only have the process killed, and cannot ask it.
    await run.cancel("changed-mind", by="ada")
    outcome = await run.outcome()
    [cancel] = coder.received("session/cancel")
    assert cancel["params"]["_meta"]["countermand"]["reason"]["code"] == "changed-mind"
    assert (outcome.state, outcome.clean, stops(outcome)) == (
        "canceled",
        True,
        {"coder": "confirmed"},
    )
    assert [(each.text, each.complete) for each in outcome.artifacts] == [("half", False)]
    assert str(outcome.spend.usd) == "0.25" and tidied(tmp_path) == ["[]"]


async def test_a_turn_whose_cost_comes_at_its_end_is_kept_and_the_budget_warns(
    fleet, hire, tmp_path, monkeypatch
):
    monkeypatch.setattr(turn, "_SPEND_DELAY", 60)
    coder = hire("wait:go", "say:done", f"cost:{0.6 * 3}", "sleep:0.5")
    run = await fleet.start(coding, Job(folder=tmp_path), budget="0.30")
    [warning] = (await shown(run, lambda outcome: outcome.warnings)).warnings
    assert warning.startswith("the budget may not stop coder")
    (tmp_path / "go").touch()
    outcome = await run.outcome()
    assert (outcome.reason.code, outcome.clean) == ("budget-exceeded", True)
    assert [(child.state, child.stop) for child in outcome.children] == [("completed", None)]
    assert [(each.text, each.complete) for each in outcome.artifacts] == [("done", True)]
    assert str(outcome.spend.usd) == "1.8" and coder.received("session/cancel") == []
    assert outcome.warnings[0].startswith("the budget did not stop coder")
    assert [event.text async for event in run.events() if event.type == "progress"] == [warning]


@pytest.mark.parametrize(
    ("step", "warnings"),
    [
        ("tokens:50", ["the budget did not cover coder: it reported no spend in usd"]),
        ("cost:0.1", None),
    ],
)
async def test_a_budget_says_if_it_never_heard_the_cost(fleet, hire, tmp_path, step, warnings):
    hire(step, late_output=0)
    outcome = await (await fleet.start(coding, Job(folder=tmp_path), budget="0.30")).outcome()
    assert (outcome.state, outcome.warnings) == ("completed", warnings)


async def test_a_permission_goes_to_a_person(fleet, hire, tmp_path):
    hire("ask:Delete the tests", "ask:Edit the code")
    run = await fleet.start(coding, Job(folder=tmp_path))
    for title, answer in [("Delete the tests", "deny"), ("Edit the code", "allow")]:
        outcome = await shown(run, lambda now, title=title: title in str(now.questions))
        assert outcome.state == "input-required"
        await run.answer(answer)
    assert (await run.outcome()).result == "[no][yes]"


async def test_a_killed_worker_leaves_no_process_and_the_undo_runs(fleet, hire, tmp_path):
    coder = hire("--stubborn", "daemon:scribbles", "hang")
    owner = await fleet.spawn(PLAYS, "tests.support.soon_missed")
    run = await fleet.start("coding", Job(folder=tmp_path))
    await coder.reached("hang")
    owner.kill()
    await fleet.serve(coding)
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, effects(outcome)) == (
        "failed",
        True,
        {"prepare": "undone"},
    )
    assert "worker was lost" in outcome.error and tidied(tmp_path) == ["[]"]
    assert len(coder.received("session/prompt")) == 1


async def test_a_worker_lost_with_its_host_is_unconfirmed(fleet, hire, tmp_path):
    coder = hire("say:half", "hang")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    owner = await fleet.spawn(PLAYS, "tests.support.soon_missed", env={"TMPDIR": str(elsewhere)})
    run = await fleet.start("coding", Job(folder=tmp_path), grace=1)
    await coder.reached("hang")
    await shown(run, lambda outcome: outcome.artifacts)
    owner.kill()
    await fleet.serve(coding)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, stops(outcome)) == (False, {"coder": "unconfirmed"})
    assert effects(outcome) == {"prepare": "undo-held"} and not (tmp_path / "tidied").exists()


async def test_a_draining_worker_sees_its_agent_through_a_question(fleet, hire, tmp_path):
    coder = hire("wait:go", "ask:Go on", "say:done")
    owner = await fleet.spawn(PLAYS, "--drain", "150s", stderr=asyncio.subprocess.PIPE)
    run = await fleet.start("coding", Job(folder=tmp_path))
    await coder.reached("wait")
    owner.send_signal(signal.SIGTERM)
    while b"draining" not in (line := await owner.stderr.readline()):
        assert line
    await fleet.serve(coding)
    (tmp_path / "go").touch()
    await shown(run, lambda outcome: outcome.questions)
    await run.answer("allow")
    assert (await run.outcome()).result == "[yes]done"
    assert await owner.wait() == 0 and coder.received("session/cancel") == []


async def test_a_process_outlasts_the_renewal_of_its_watch_and_a_drain(
    fleet, hire, tmp_path, monkeypatch
):
    monkeypatch.setattr(watches, "PACES", ((0, 3600),))
    coder, stop = hire("wait:go", "ask:Go on", "say:done"), asyncio.Event()

    async def own():
        async with running(await fleet.client(), [coding], drain=150):
            await stop.wait()

    async def is_renewed():
        pending = (await (await fleet.handle(run)).describe()).raw_description.pending_activities
        return [each.activity_type.name for each in pending] == [names.RENEW]

    run = await fleet.start("coding", Job(folder=tmp_path))
    owner = asyncio.create_task(own())
    await coder.reached("wait")
    await eventually(is_renewed)
    stop.set()
    await fleet.serve(coding)
    (tmp_path / "go").touch()
    await shown(run, lambda outcome: outcome.questions)
    await run.answer("allow")
    assert (await run.outcome()).result == "[yes]done"
    await owner
    assert coder.received("session/cancel") == []


async def test_a_drain_that_runs_out_stops_the_agent_and_the_undo_runs(fleet, hire, tmp_path):
    coder = hire("daemon:scribbles", "hang")
    async with running(await fleet.client(), [coding], drain=0):
        run = await fleet.start("coding", Job(folder=tmp_path))
        await coder.reached("hang")
    await fleet.serve(coding)
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, tidied(tmp_path)) == ("failed", True, ["[]"])
    assert len(coder.received("session/prompt")) == 1


@pytest.mark.parametrize(
    ("speaks", "manner", "stop"), [(1, "finish", "finished"), (2, "twice", "confirmed")]
)
async def test_a_loser_that_claims_to_have_finished_wins_nothing(
    fleet, hire, agent, speaks, manner, stop
):
    coder = hire("--version", str(speaks), "--on-cancel", manner, "ask:Push to main")
    run = await fleet.start(contest, grace=120)
    await shown(run, lambda outcome: outcome.questions)
    await agent.wait_for("chunk", 3)
    agent.release()
    outcome = await run.outcome()
    assert (outcome.result, outcome.clean) == ("wait", True)
    assert stops(outcome) == {"coder": stop, "wait": None}
    with pytest.raises(TooLate):
        await run.answer("allow")
    assert [each["result"] for each in coder.received(None)] == [
        {"outcome": {"outcome": "cancelled"}}
    ]
    events = [event async for event in run.events()]
    ends = [each for each in events if each.source == "coder" and each.stop]
    assert len(ends) == 1 and coder.alive() == []
