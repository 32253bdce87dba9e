"""The client for callers that are not async."""

import asyncio
import inspect
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import countermand
from countermand import Saga, Unavailable, UnknownRun, UsageError, delegation
from countermand.ops.local_server import free_port
from countermand.testing import Behaviour
from tests.support.steps import ask, do


@delegation
async def double(saga: Saga, word: str) -> str:
    return word * 2


@delegation
async def greet(saga: Saga, name: str) -> str:
    return f"{await saga.ask('How?')} {name}"


@delegation
async def errand(saga: Saga) -> None:
    await do(saga, "a")
    await ask(saga, "task")


@pytest.fixture
async def client(fleet):
    del fleet.config["store"]
    await fleet.serve(errand)
    return countermand.connect_sync(
        target_host=fleet.temporal.address, task_queue=fleet.queue, config=fleet.config_file
    )


@pytest.mark.parametrize("name", ["Client", "Run"])
def test_it_has_every_method_of_the_async_one(name):
    theirs, ours = getattr(countermand, name), getattr(countermand, f"Sync{name}")
    for method in (name for name, _ in inspect.getmembers(theirs, callable) if name[0] != "_"):
        wanted, had = (inspect.signature(getattr(c, method)).parameters for c in (theirs, ours))
        assert wanted.items() <= had.items()


async def test_a_run_is_started_watched_and_cancelled(client, agent, book):
    agent.behaviour = Behaviour(chunks=1, then="wait")

    def use():
        run = client.start(errand)
        seen = next(event for event in run.events() if event.chunk)
        with pytest.raises(TimeoutError):
            run.outcome(timeout="50ms")
        assert run.cancel(by="shop").answer == "accepted"
        with pytest.raises(UnknownRun):
            client.run("nobody").show()
        assert [*run.events(seen.offset)][-1].outcome == run.outcome()
        return run.outcome()

    outcome = await asyncio.to_thread(use)
    assert (outcome.state, outcome.clean, outcome.reason.by) == ("canceled", True, "shop")
    assert book.log == ["+a", "-a"] and not agent.working


async def test_threads_share_one_client(client):
    def use():
        with ThreadPoolExecutor(8) as pool:
            return [*pool.map(lambda word: client.start(double, word).outcome().result, "abcdefgh")]

    assert await asyncio.to_thread(use) == [word * 2 for word in "abcdefgh"]


async def test_a_callback_that_uses_the_client_is_refused_and_does_not_hang(client, fleet):
    def use():
        run = client.start(greet, "ann", labels={"test": fleet.queue})
        while not client.runs(labels={"test": fleet.queue}):
            pass
        client.cancel_all(labels={"test": fleet.queue}, wait=True, progress=lambda *_: run.show())

    with pytest.raises(UsageError, match="a callback cannot"):
        await asyncio.to_thread(use)


def test_it_connects_when_used_and_not_before():
    client = countermand.connect_sync(target_host=f"127.0.0.1:{free_port()}", config={})
    for _ in range(2):
        with pytest.raises(Unavailable, match="cannot reach Temporal"):
            client.runs()


async def test_it_works_on_both_sides_of_a_fork(client, fleet):
    command = (sys.executable, "-m", "tests.client.forking")
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    server = await asyncio.create_subprocess_exec(*command, env=fleet.environment, **pipes)
    out, err = await server.communicate()
    assert server.returncode == 0 and b"Traceback" not in err, err.decode()
    *children, parent = map(json.loads, out.splitlines())
    assert parent == {"result": "hello parent"}
    assert {child["result"] for child in children} == {"firstfirst", "secondsecond"}
    for child in children:
        assert child["large"] and child["inherited"] and "before a fork" in child["iterator"]
        assert "was forked" in child["runtime"] and "was forked" in child["plain"]
