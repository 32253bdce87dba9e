"""Real servers in whole runs: Temporal, a worker and the Outcome, judged by their own count."""

import asyncio

from countermand.agents.a2a.probe import probe
from dev.interop.a2a.agents import AGENTS, LISTING, SDKS, job, on, written
from tests.agents.a2a.delegations import conversation, errand, text_of
from tests.support.fleet import effects, shown, stops

AGNO = ["agno", "agno-no-db", "agno-team"]


@on(*SDKS, *AGNO)
async def test_a_cancel_mid_stream_stops_the_work_and_keeps_its_output(real, fleet, book):
    fleet.config["agents"]["agent"] = real.settings
    run = await fleet.start(errand, {"agent": (message := job(2000))})
    await shown(run, text_of)
    await run.cancel()
    outcome = await run.outcome()
    units = await real.final_units(message)
    assert 0 < units < 2000
    assert (outcome.state, outcome.clean) == ("canceled", True)
    assert (stops(outcome), outcome.artifacts[0].complete) == ({"agent": "confirmed"}, False)
    # The unit that was under way when the cancel landed may have been done and never sent.
    assert text_of(outcome) in (written(units), written(units - 1))
    assert book.log == ["+hold", f"-{message}", "-hold"]
    assert book.undos[message].result.text == text_of(outcome)


@on("fasta2a")
async def test_a_cancel_that_stops_nothing_is_unclean_until_the_work_ends(real, fleet, book):
    fleet.config["agents"]["agent"] = real.settings
    run = await fleet.start(errand, {"agent": (message := job(2000))}, grace=1)
    await shown(run, text_of)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, stops(outcome)) == (False, {"agent": "unconfirmed"})
    await real.reaches(message, real.units(message) + 3)
    assert book.log == ["+hold", "-hold"]

    real.let_finish(message)
    outcome = await shown(run, lambda outcome: outcome.clean)
    assert stops(outcome) == {"agent": "finished"}
    assert text_of(outcome) == written(await real.final_units(message))
    assert book.log == ["+hold", "-hold", f"-{message}"]


@on(*AGENTS)
async def test_two_tasks_share_a_context(real, fleet):
    fleet.config["agents"]["agent"] = real.settings
    messages = [job(1), job(2)]
    outcome = await (await fleet.start(conversation, messages)).outcome()
    assert [text.removesuffix("done\n") for text in outcome.result] == [written(1), written(2)]
    assert [real.units(message) for message in messages] == [1, 2]
    assert real.contexts(messages[0]) == real.contexts(messages[1]) != set()


@on(*SDKS, *AGNO)
async def test_a_probe_finds_what_the_compatibility_table_says(real):
    async with real.worker() as worker:
        found = await probe(worker.adapter, message := job(2000), 60, 60, asyncio.Event())
    assert (found.dialect, found.stop, found.unclean) == (real.dialect, "confirmed", None)
    assert found.look_up == (real.name in LISTING)
    forgets = real.name in ("agno-no-db", "agno-team")
    assert found.partial_output == ("stream-only" if forgets else "read-back")
    assert await real.final_units(message) < 2000


async def test_agno_runs_are_lost_with_their_worker_and_reported_so(connect, fleet, book):
    agents = {name: await connect(name) for name in AGNO}
    messages = {name: job(2000) for name in AGNO}
    fleet.config["agents"] = {name: real.settings for name, real in agents.items()}
    worker = await fleet.spawn(errand.function.__module__)
    runs = {name: await fleet.start("errand", {name: messages[name]}, grace=4) for name in AGNO}
    received = {name: text_of(await shown(run, text_of)) for name, run in runs.items()}
    worker.kill()
    await worker.wait()
    await fleet.serve(errand)

    for name, run in runs.items():
        outcome = await run.outcome()
        assert (outcome.state, effects(outcome)) == ("failed", {"hold": "undone"})
        assert "run lost" in outcome.error
        assert text_of(outcome).startswith(received[name])
    stored, team = [
        await shown(runs[name], lambda outcome: outcome.children[0].effect == "undone")
        for name in ("agno", "agno-team")
    ]
    forgetful = await runs["agno-no-db"].show()
    assert (stored.clean, team.clean, forgetful.clean) == (True, False, False)
    assert "members" in team.children[0].detail
    assert stops(forgetful) == {"agno-no-db": "unconfirmed"}
    for name, run in runs.items():
        units = await agents[name].final_units(messages[name])
        assert units < 2000 and written(units).startswith(text_of(await run.show()))


@on("agno-workflow")
async def test_an_agno_workflow_has_no_cancel_route_and_is_reported_so(real, fleet, book):
    fleet.config["agents"]["agent"] = real.settings
    run = await fleet.start(errand, {"agent": (message := job(2000))}, grace=5)
    await shown(run, text_of)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, stops(outcome)) == (False, {"agent": "unconfirmed"})
    assert "the cancel gave not found (HTTP 404" in outcome.children[0].detail
    assert text_of(outcome) and written(real.units(message)).startswith(text_of(outcome))
    assert book.log == ["+hold", "-hold"]


@on("agno-workflow")
async def test_an_agno_workflow_that_ends_within_the_grace_is_undone(real, fleet, book):
    fleet.config["agents"]["agent"] = real.settings
    run = await fleet.start(errand, {"agent": (message := job(40))}, grace=60)
    await real.reaches(message, 1)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, stops(outcome)) == (True, {"agent": "finished"})
    assert (text_of(outcome), real.units(message)) == (written(40), 40)
    assert book.log == ["+hold", f"-{message}", "-hold"]
