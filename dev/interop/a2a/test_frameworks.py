"""The servers of LangGraph, Strands and Google ADK in whole runs, judged by their own count."""

from dev.interop.a2a.agents import job, on, written
from tests.agents.a2a.delegations import conversation, errand, text_of
from tests.support.fleet import shown, stops

STREAMING = ["langgraph", "strands", "adk-streaming"]
ALL = [*STREAMING, "adk"]


def reply(real, units):
    """Strands ends each reply with a line break of its own."""
    return written(units) + ("\n" if real.name == "strands" else "")


def has_a_task(outcome):
    return any(child.task_id for child in outcome.children)


@on(*ALL)
async def test_each_task_of_a_context_gives_its_own_whole_reply(real, fleet):
    fleet.config["agents"]["agent"] = real.settings
    messages = [job(3), job(2)]
    outcome = await (await fleet.start(conversation, messages)).outcome()
    assert (outcome.result, outcome.clean) == ([reply(real, 3), reply(real, 2)], True)
    assert [real.units(message) for message in messages] == [3, 2]
    assert real.contexts(messages[0]) == real.contexts(messages[1])


@on(*STREAMING)
async def test_a_cancel_stops_the_work_and_keeps_what_was_streamed(real, fleet, book):
    fleet.config["agents"]["agent"] = real.settings
    run = await fleet.start(errand, {"agent": (message := job(2000))})
    await real.reaches(message, 5)
    await run.cancel()
    outcome = await run.outcome()
    units = await real.final_units(message)
    assert units < 2000
    assert (outcome.state, outcome.clean) == ("canceled", True)
    assert stops(outcome) == {"agent": "confirmed"}
    assert [artifact.complete for artifact in outcome.artifacts] == [False]
    # The unit that was under way when the cancel landed may have been done and never sent.
    assert text_of(outcome) in (written(units), written(units - 1))
    assert book.log == ["+hold", f"-{message}", "-hold"]
    assert book.undos[message].result.text == text_of(outcome)


@on("adk")
async def test_adk_stops_with_no_output_unless_it_is_set_to_stream(real, fleet):
    fleet.config["agents"]["agent"] = real.settings
    run = await fleet.start(errand, {"agent": (message := job(2000))})
    await real.reaches(message, 5)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, stops(outcome), text_of(outcome)) == (True, {"agent": "confirmed"}, "")
    assert await real.final_units(message) < 2000


@on("langgraph-def")
async def test_langgraph_says_canceled_while_a_node_that_is_not_async_works_on(real, fleet):
    """Nothing on the wire tells this from a stop, so the docs warn of it."""
    fleet.config["agents"]["agent"] = real.settings
    run = await fleet.start(errand, {"agent": (message := job(2000))})
    await real.reaches(message, 5)
    await run.cancel()
    assert stops(await run.outcome()) == {"agent": "confirmed"}
    await real.reaches(message, real.units(message) + 5)


@on(*ALL)
async def test_the_reply_is_the_same_after_a_worker_restarts(real, fleet):
    fleet.config["agents"]["agent"] = real.settings
    async with fleet.serving(errand):
        run = await fleet.start(errand, {"agent": (message := job(40))})
        await shown(run, has_a_task)
        await real.reaches(message, 3)
    assert real.units(message) < 40, "the task ended before its worker did"
    await fleet.serve(errand)
    outcome = await run.outcome()
    assert (outcome.result, outcome.clean) == ([reply(real, 40)], True)
    assert real.units(message) == 40


@on(*ALL)
async def test_a_lost_send_is_found_except_on_strands(real):
    async with real.worker() as first, real.worker() as second:
        lists = real.name != "strands"
        begun = first.start(message := job(2000 if lists else 4))
        await real.reaches(message, 1)
        assert (await second.adapter.client.dialect()).name == real.dialect
        stopped = await second.stop(begun.call)
        await begun
    if lists:
        assert (stopped.last.state, stopped.last.task_id) == ("canceled", begun.last.task_id)
        assert await real.final_units(message) < 2000
    else:
        assert stopped.last.obstacle.startswith("send lost")
        assert real.units(message) == 4
