"""Calls that an old-era server makes tasks of, judged by the requests in its log."""

import itertools
import logging

import pytest

from tests.agents.mcp.servers import call, is_alive, tool
from tests.support.fleet import eventually, shown, stops


async def working(fleet, served, **arguments):
    run = await fleet.start(call, tool("job", **arguments), grace=600)
    await eventually(lambda: served.entries("tasks/get"))
    return run


@pytest.mark.parametrize(("is_trusted", "stop"), [(False, "unconfirmed"), (True, "confirmed")])
async def test_cancelled_is_no_evidence_unless_the_config_trusts_it(fleet, shop, is_trusted, stop):
    served = await shop("http", **({"trust_cancelled": True} if is_trusted else {}))
    run = await working(fleet, served)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.clean, stops(outcome)) == (is_trusted, {"server": stop})


async def test_polls_keep_the_servers_interval(fleet, shop):
    served = await shop("http")
    await working(fleet, served, interval=300)
    await eventually(lambda: len(served.entries("tasks/get")) > 2)
    assert min(b - a for a, b in itertools.pairwise(served.names("tasks/get"))) >= 0.3


async def test_a_busy_server_is_asked_again_and_still_gets_the_cancel(fleet, shop):
    served = await shop("http", trust_cancelled=True)
    run = await working(fleet, served)
    served.flag("busy").touch()
    await eventually(lambda: served.names("busy").count("tasks/get") > 1, 10)
    assert (await shown(run, lambda outcome: outcome.children)).state == "working"
    await run.cancel()
    await served.reached("busy", "tasks/cancel")
    served.flag("busy").unlink()
    assert (await run.outcome()).clean and served.entries("tasks/cancel")


async def test_a_task_that_was_given_up_is_cancelled_once_the_server_answers(fleet, shop):
    served = await shop("http", trust_cancelled=True, patience=0.2)
    run = await working(fleet, served)
    served.flag("busy").touch()
    await eventually(lambda: "tasks/cancel" in served.names("busy"), 10)
    served.flag("busy").unlink()
    assert (await run.outcome()).state == "failed"
    await shown(run, lambda outcome: outcome.clean)
    assert served.entries("tasks/cancel")


async def test_only_our_own_sessions_are_kept_out_of_the_log(fleet, shop, caplog):
    caplog.set_level(logging.INFO)
    await shop("http")
    await (await fleet.start(call, tool("page"))).outcome()
    theirs = ["client", "client.billing", "mcp.client.streamable_http", "httpx2"]
    for name in theirs:
        logging.getLogger(name).warning("the user's own")
    heard = [each for each in caplog.records if each.name in theirs]
    assert [each.message for each in heard] == ["the user's own"] * len(theirs)


async def test_a_result_of_an_unknown_type_is_no_success(fleet, shop):
    await shop("http")
    outcome = await (await fleet.start(call, tool("report", resultType="later"))).outcome()
    assert (outcome.state, outcome.clean) == ("failed", False) and "'later'" in outcome.error


async def test_a_cancelled_task_over_stdio_is_confirmed_by_the_end_of_its_process(fleet, shop):
    served = await shop(trust_cancelled=True, spares=0)
    run = await working(fleet, served)
    await run.cancel()
    assert (await run.outcome()).clean and not is_alive(await served.reached("start", "job"))
