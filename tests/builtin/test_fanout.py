import pytest

from countermand.testing import Behaviour
from countermand.worker.serve import running
from tests.support.fleet import shown, stops

WAIT = Behaviour(then="wait")


def call(name, undo=False, **more):
    undone = {"undo": f"release {name}"} if undo else {}
    return {"name": name, "agent": "agent", "message": f"book {name}", **undone, **more}


def messages(agent, containing=""):
    return [entry.message for entry in agent.entries("started", containing)]


@pytest.fixture
async def fanout(fleet):
    await fleet.serve(max_concurrent_activities=1)
    return lambda *calls, **job: fleet.start("fanout", {"calls": calls, **job})


async def test_all_gives_each_reply_by_name_and_keeps_to_the_limit(fanout, agent):
    agent.behaviour = Behaviour(chunks=["done"], pace=0.02)
    calls = [call("a", undo=True), call("b"), call("c", message={"n": 1}, undo=True)]
    outcome = await (await fanout(*calls, limit=1)).outcome()
    assert {name: each["text"] for name, each in outcome.result.items()} == dict.fromkeys(
        "abc", "done"
    )
    lives = [entry.kind for entry in agent.log if entry.kind in ("started", "completed")]
    assert lives == ["started", "completed"] * 3
    assert messages(agent) == ["book a", "book b", '{"data":{"n":1}}']


@pytest.mark.parametrize(
    ("job", "winners"), [({"mode": "race"}, "a"), ({"mode": "quorum", "quorum": 2}, "ab")]
)
async def test_the_losers_are_stopped_and_then_sent_their_undo(fanout, agent, job, winners):
    agent.when = {"book": WAIT}
    run = await fanout(*(call(name, undo=True) for name in "abc"), **job)
    await agent.wait_for("started", 3)
    for name in winners:
        agent.release(f"book {name}")
    outcome = await run.outcome()
    assert (sorted(outcome.result), outcome.clean, agent.working) == ([*winners], True, [])
    losers = sorted(set("abc") - set(winners))
    assert sorted(messages(agent, "release")) == [f"release {name}" for name in losers]
    order = [(entry.kind, entry.message) for entry in agent.log]
    for name in losers:
        assert order.index(("stopped", f"book {name}")) < order.index(
            ("started", f"release {name}")
        )
        assert agent.task(f"release {name}").context_id == agent.task(f"book {name}").context_id


async def test_a_cancel_undoes_what_was_sent_and_nothing_else(fanout, agent):
    agent.when = {"book b": WAIT}
    run = await fanout(*(call(name, undo=True) for name in "abc"), limit=1)
    await agent.wait_for("started", 2)
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean) == ("canceled", True)
    assert messages(agent) == ["book a", "book b", "release b", "release a"]
    assert stops(outcome) == {"a": None, "b": "confirmed", "c": "not-started"}


async def test_an_unknown_agent_fails_the_run_before_any_call_is_sent(fanout, agent):
    for others in ([], [call("check-agents")]):
        outcome = await (await fanout(*others, call("b", True, agent="stranger"))).outcome()
        assert (outcome.state, outcome.clean, agent.log) == ("failed", True, [])
        assert "no agent called 'stranger'" in outcome.error


async def test_an_undo_whose_reply_is_lost_is_found_and_not_sent_again(fanout, agent):
    agent.when = {"book": Behaviour(then="fail"), "release": Behaviour(reply="dropped")}
    outcome = await (await fanout(call("a", undo=True))).outcome()
    assert (outcome.state, outcome.clean, outcome.children[0].effect) == ("failed", True, "undone")
    assert messages(agent) == ["book a", "release a"]


async def test_an_undo_of_unknown_fate_is_unclean_and_not_even_a_retry_repeats_it(fleet, agent):
    agent.when = {"book": Behaviour(then="fail"), "release": Behaviour(reply="dropped")}
    agent.listing = False
    await fleet.serve()
    run = await fleet.start("fanout", {"calls": [call("a", undo=True)]}, grace=1)
    for outcome in (await run.outcome(), await run.retry()):
        assert (outcome.clean, outcome.children[0].effect) == (False, "undo-failed")
    assert "send lost" in outcome.children[0].detail
    assert messages(agent) == ["book a", "release a"]


async def test_an_undo_that_the_agent_fails_is_unclean_until_a_retry_gets_it_done(fanout, agent):
    agent.behaviour = Behaviour(then="fail")
    run = await fanout(call("a", undo=True))
    assert (await run.outcome()).clean is False
    assert messages(agent) == ["book a", "release a"]
    agent.behaviour = Behaviour()
    assert (await run.retry()).clean
    assert messages(agent) == ["book a", "release a", "release a"]


async def test_an_undo_is_sent_once_though_its_worker_stops(fleet, agent):
    agent.when = {"book": Behaviour(then="fail"), "release": WAIT}
    async with running(await fleet.client(), []):
        run = await fleet.start("fanout", {"calls": [call("a", undo=True)]})
        await agent.wait_for("chunk", 3, containing="release")
    await fleet.serve()
    await shown(run, lambda outcome: outcome.children[0].effect == "undoing")
    agent.release()
    assert (await run.outcome()).clean
    assert messages(agent) == ["book a", "release a"]
