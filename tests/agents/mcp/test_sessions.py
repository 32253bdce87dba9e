"""A session is one run's, and its undos use it. Judged by the carts and processes of a server."""

import asyncio
import contextlib
import sys
from pathlib import Path

import pytest
from temporalio import activity
from temporalio.exceptions import ApplicationError

from countermand import ChildFailed, Saga, Undo, delegation, send_undo
from countermand.model.outcome import walk
from tests.agents.mcp.servers import call, is_alive, tool
from tests.support.fleet import eventually, shown, swept

pytestmark = pytest.mark.heavy

HERE = sys.modules[__name__]


@delegation
async def fill(saga: Saga, page: str) -> None:
    await saga.delegate("server", tool("open", page=page), name="open")
    add, remove = tool("add", item="tea"), tool("remove", item="tea")
    await saga.delegate("server", add, undo=remove, name="add")


@delegation
async def browse(saga: Saga, page: str) -> None:
    await fill.function(saga, page)
    await saga.delegate("server", tool("slow"), name="slow")


@delegation
async def linger(saga: Saga, page: str) -> list[str]:
    await fill.function(saga, page)
    await saga.ask("Go on?")
    seen = []
    for _ in range(2):
        try:
            seen.append((await saga.delegate("server", tool("page"))).text)
        except ChildFailed as error:
            seen.append(str(error))
    return seen


@delegation
async def adopt(saga: Saga) -> None:
    await saga.gather(saga.delegate(fill, "a"), saga.delegate(fill, "b"))
    await saga.ask("Go on?")


@delegation
async def add_slowly(saga: Saga) -> None:
    await saga.delegate("server", tool("open", page="a"))
    add = tool("add", item="tea", until="release")
    await saga.delegate("server", add, undo=tool("remove", item="tea"))


@delegation
async def add_twice(saga: Saga) -> None:
    await saga.delegate("server", tool("open", page="a"))
    add, remove = tool("add", item="tea", until="release"), tool("remove", item="tea")
    await saga.gather(*(saga.delegate("server", add, undo=remove) for _ in range(2)))


@delegation
async def impatient(saga: Saga) -> str:
    await saga.delegate("server", tool("open", page="a"))
    slow, quick = saga.delegate("server", tool("slow")), saga.delegate("server", tool("page"))
    await saga.race(slow, quick)
    return (await saga.delegate("server", tool("page"))).text


@delegation
async def staggered(saga: Saga) -> None:
    async def open_after(saga: Saga, delay: float) -> None:
        await asyncio.sleep(delay)
        await saga.delegate("server", tool("open", page=str(delay)))

    await saga.gather(*(saga.branch(open_after, 0.2 * n) for n in range(5)))


@delegation
async def continuing(saga: Saga, is_first: bool) -> str:
    if is_first:
        await saga.delegate("server", tool("open", page="a"))
        await saga.continue_as_new(False)
    await asyncio.sleep(0.5)
    return (await saga.delegate("server", tool("page"))).text


@activity.defn
async def remove_unless(undo: Undo[dict, object]) -> None:
    if Path(undo.input["arguments"]["down"]).exists():
        raise ApplicationError("not now")
    await send_undo(undo, "server", tool("remove", item="tea"))


@delegation
async def retried(saga: Saga, down: str) -> None:
    await saga.delegate("server", tool("open", page="a"))
    add = tool("add", item="tea", down=down)
    await saga.delegate("server", add, undo=remove_unless, undo_attempts=1)
    raise ValueError("no payment")


def carts(served):
    return dict(served.names("cart"))


def child(outcome, name):
    return next(each for each in outcome.children if each.name == name)


async def asking(fleet, *what):
    run = await fleet.start(*what)
    await shown(run, lambda outcome: outcome.questions)
    return run


async def cancelled(run):
    await run.cancel()
    return await run.outcome()


async def ended(pid):
    await eventually(lambda: not is_alive(pid))


async def test_undos_use_the_runs_session_though_a_call_in_it_is_stopped(fleet, shop):
    served = await shop()
    runs = {page: await fleet.start(browse, page, grace=600) for page in "ab"}
    processes = {page: await served.reached("start", page) for page in "ab"}
    for page, left in [("a", {"a": [], "b": ["tea"]}), ("b", {"a": [], "b": []})]:
        outcome = await cancelled(runs[page])
        assert carts(served) == left
        assert outcome.clean and child(outcome, "add").effect == "undone"
        assert (child(outcome, "slow").state, child(outcome, "slow").stop) == (
            "canceled",
            "confirmed",
        )
        assert not is_alive(processes[page])


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_session_ends_with_its_run_and_the_next_run_has_a_new_one(fleet, shop, transport):
    served = await shop(transport)
    await (await fleet.start(call, tool("open", page="mine"))).outcome()
    assert (await (await fleet.start(call, tool("page"))).outcome()).result["text"] == "None"
    if transport == "stdio":
        await ended(await served.reached("open", "mine"))
    else:
        await served.reached("closed", "mine")


async def test_a_runs_first_call_goes_to_a_process_that_is_up_already(fleet, shop):
    served = await shop()
    await (await fleet.start(call, tool("open", page="a"))).outcome()
    await eventually(lambda: len({pid for _, pid in served.entries("listed")}) == 2)
    spare = served.entries("listed")[-1][1]
    await (await fleet.start(call, tool("open", page="b"))).outcome()
    assert await served.reached("open", "b") == spare


async def test_a_stateless_server_is_shared(fleet, shop):
    served = await shop(stateless=True)
    for page in "ab":
        await (await fleet.start(call, tool("open", page=page))).outcome()
    assert len({pid for _, pid in served.entries("open")}) == 1


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.rare
async def test_calls_and_undos_find_the_session_in_a_fleet(fleet, shop, transport):
    served = await shop(transport)
    for _ in range(3):
        await fleet.serve(HERE)
    runs = await asyncio.gather(*(asking(fleet, linger, page) for page in "abcd"))
    assert all(each.clean for each in await asyncio.gather(*map(cancelled, runs)))
    assert carts(served) == {page: [] for page in "abcd"}


async def test_first_calls_that_overlap_open_one_session(fleet, shop):
    served = await shop()
    entry = fleet.config["agents"]["server"]
    entry["mcp"] = ["sh", "-c", 'sleep 1; exec "$@"', "sh", *entry["mcp"]]
    for _ in range(3):
        await fleet.serve(HERE)
    assert (await (await fleet.start(staggered)).outcome()).state == "completed"
    assert len({pid for _, pid in served.entries("open")}) == 1


async def test_a_childs_session_lasts_while_its_parent_may_undo_its_calls(fleet, shop):
    served = await shop()
    await fleet.serve(HERE)
    outcome = await cancelled(await asking(fleet, adopt))
    assert outcome.clean and carts(served) == {"a": [], "b": []}
    for _, process in served.entries("open"):
        await ended(process)


async def test_an_undo_that_the_follow_up_retries_has_the_session(fleet, shop, tmp_path):
    served = await shop()
    (down := tmp_path / "down").touch()
    run = await fleet.start(retried, str(down))
    assert not (await run.outcome()).clean
    down.unlink()
    await shown(run, lambda outcome: outcome.clean)
    assert carts(served) == {"a": []}
    await ended(await served.reached("open", "a"))


async def test_a_terminated_runs_undos_have_its_session_which_then_ends(fleet, shop):
    served = await shop()
    run = await fleet.start(browse, "a")
    process = await served.reached("start", "a")
    await shown(run, lambda outcome: outcome.children[-1].task_id)
    await (await fleet.handle(run)).terminate()
    await swept(await fleet.client())
    await shown(run, lambda outcome: outcome.clean)
    assert carts(served) == {"a": []}
    await ended(process)


async def test_a_session_goes_on_into_a_new_history(fleet, shop):
    await shop()
    assert (await (await fleet.start(continuing, True)).outcome()).result == "a"


async def test_a_session_is_kept_for_a_failed_undo_only_so_long(fleet, shop):
    served = await shop(keep_session=0.5)
    served.flag("down").touch()
    assert not (await cancelled(await asking(fleet, linger, "a"))).clean
    await ended(await served.reached("open", "a"))


@pytest.mark.parametrize("loss", ["exit", "expiry", "worker"])
async def test_an_undo_is_not_sent_without_its_session_and_the_outcome_says_so(fleet, shop, loss):
    served = await shop("http" if loss == "expiry" else "stdio")
    async with fleet.serving(HERE):
        run = await asking(fleet, linger, "a")
        process = await served.reached("open", "a")
        if loss == "exit":
            await (await asyncio.create_subprocess_exec("kill", str(process))).wait()
            await ended(process)
        elif loss == "expiry":
            served.flag("expired").touch()
        if loss != "worker":
            await cancelled(run)
    if loss == "worker":
        await ended(process)
        await fleet.serve(HERE)
        await cancelled(run)
    outcome = await run.outcome()
    assert carts(served) == {"a": ["tea"]}
    assert not outcome.clean and child(outcome, "add").effect == "undo-failed"
    assert "session with the server is gone" in child(outcome, "add").detail


async def test_a_call_is_told_that_the_session_is_gone_and_the_next_has_a_new_one(fleet, shop):
    served = await shop()
    run = await asking(fleet, linger, "a")
    process = await served.reached("open", "a")
    await (await asyncio.create_subprocess_exec("kill", str(process))).wait()
    await ended(process)
    await run.answer("yes")
    told, page = (await run.outcome()).result
    assert "session with the server is gone" in told and page == "None"


@pytest.mark.parametrize(
    ("transport", "stateless"), [("stdio", False), ("stdio", True), ("http", False)]
)
async def test_a_call_with_an_undo_is_given_time_to_end_and_is_undone(
    fleet, shop, transport, stateless
):
    served = await shop(transport, cancel_timeout=600, stateless=stateless)
    run = await fleet.start(add_slowly, grace=600)
    await served.reached("start", "a")
    await run.cancel()
    await shown(run, lambda outcome: outcome.children[1].state == "canceling")
    await asyncio.sleep(0.3)
    served.release()
    assert (await run.outcome()).clean
    assert [cart for _, cart in served.names("cart")] == [["tea"], []]


@pytest.mark.parametrize(("adding", "calls"), [(add_slowly, 1), (add_twice, 2)])
async def test_a_call_whose_stop_costs_the_session_is_not_undone(fleet, shop, adding, calls):
    served = await shop(cancel_timeout=0.1, undo_after_error=["add"])
    run = await fleet.start(adding)
    await eventually(lambda: len(served.entries("start")) == calls)
    process = await served.reached("start", "a")
    outcome = await cancelled(run)
    assert not outcome.clean and not is_alive(process) and not served.entries("cart")
    # Of two calls, one may be seen to have ended only by the follow-up.
    await shown(run, lambda now: "session with the server is gone" in now.children[1].detail)


async def test_a_run_goes_on_in_its_session_after_a_race_and_ends_clean(fleet, shop):
    served = await shop()
    outcome = await (await fleet.start(impatient, grace=600)).outcome()
    assert (outcome.result, outcome.clean) == ("a", True)
    assert not is_alive(await served.reached("stop", "a"))


@activity.defn
async def note_tea() -> None:
    pass


@activity.defn
async def remove_tea(undo: Undo) -> None:
    await send_undo(undo, "server", tool("remove", item="tea"))


@delegation
async def reopened(saga: Saga) -> None:
    await saga.delegate("server", tool("add", item="tea"))
    await saga.step(note_tea, undo=remove_tea, undo_attempts=1)
    await saga.ask("Go on?")
    with contextlib.suppress(ChildFailed):
        await saga.delegate("server", tool("page"))
    await saga.delegate("server", tool("open", page="new"))
    raise ValueError("no payment")


async def test_a_steps_undo_is_not_sent_in_a_later_session(fleet, shop):
    served = await shop()
    run = await asking(fleet, reopened)
    [(_, process)] = served.entries("cart")
    await (await asyncio.create_subprocess_exec("kill", str(process))).wait()
    await ended(process)
    await run.answer("yes")
    outcome = await run.outcome()
    assert not outcome.clean and outcome.steps[0].effect == "undo-failed"
    assert carts(served) == {None: ["tea"]}


@delegation
async def script(saga: Saga, moves: list) -> None:
    """A list is a child delegation."""
    for move in moves:
        if isinstance(move, list):
            await saga.delegate(script, move)
        elif move in ("add", "add there"):
            host = await saga.host() if move == "add there" else None
            await saga.delegate("server", tool("add", item="tea"), host=host)
        elif move == "open":
            await saga.delegate("server", tool("open", page="other"))
        elif move == "step":
            await saga.step(note_tea, undo=remove_tea, undo_attempts=1)
        else:
            raise ValueError("no payment")


def undone(outcome):
    return [item.effect for path, item in walk(outcome) if path.endswith("note_tea")]


@pytest.mark.parametrize(
    "moves",
    [
        [["add"], "step", "fail"],
        ["open", ["add"], "step", "fail"],
        ["add", ["step"], "fail"],
        ["add", [["step", "fail"]]],
        [["add"], ["step", "fail"]],
        [["step"], "add", "fail"],
        ["add there", "step", "fail"],
    ],
    ids=str,
)
async def test_a_steps_undo_reaches_the_session_of_the_work_or_is_not_clean(fleet, shop, moves):
    served = await shop("http")
    fleet.config["host"] = "here"
    outcome = await (await fleet.start(script, moves)).outcome()
    made = served.entries("cart")
    assert (outcome.clean, undone(outcome), len(made)) in [
        (False, ["undo-failed"], 1),
        (True, ["undone"], 2),
    ]
    assert len(set(served.names("cart in"))) == 1


@pytest.mark.parametrize(
    ("moves", "stateless"),
    [
        (["step", "fail"], False),
        (["open", ["add", "step"], "fail"], False),
        (["open", ["add"], "step", "fail"], True),
    ],
    ids=str,
)
async def test_a_steps_undo_is_sent_where_there_is_no_doubt(fleet, shop, moves, stateless):
    served = await shop("http", stateless=stateless)
    outcome = await (await fleet.start(script, moves)).outcome()
    assert outcome.clean and undone(outcome) == ["undone"] and served.names("cart")[-1][1] == []
    assert stateless or len(set(served.names("cart in"))) == 1
