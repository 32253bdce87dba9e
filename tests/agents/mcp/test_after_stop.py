"""A stopped run's session has ended, and its state with it. Judged by the server's own log."""

import pytest

from countermand import ChildFailed, Saga, delegation
from countermand.model.outcome import walk
from tests.after_stop.script import asking
from tests.agents.mcp.servers import is_alive, tool
from tests.support.fleet import eventually

pytestmark = pytest.mark.heavy


@delegation
async def buy(saga: Saga, item: str) -> None:
    await saga.delegate("server", tool("add", item=item), undo=tool("remove", item=item))
    await saga.ask("Go on?")


@delegation
async def save(saga: Saga, path: str) -> None:
    await saga.delegate("server", tool("create", path=path), undo=tool("delete", path=path))
    await saga.ask("Go on?")


@delegation
async def look(saga: Saga, first: dict) -> str:
    await saga.delegate("server", first, name="first")
    await saga.ask("Go on?")
    try:
        return (await saga.delegate("server", tool("page"))).text
    except ChildFailed as error:
        return str(error)


async def kept(fleet, served, delegation, input, has_session=True):
    run = await asking(await fleet.start(delegation, input))
    used = {pid for what in ("cart", "open") for _, pid in served.entries(what)}
    await run.cancel(keep=True)
    assert (await run.outcome()).clean
    await eventually(lambda: not (has_session and any(map(is_alive, used))))
    return run


async def take_back(run, how, other):
    if how == "undo":
        return await run.undo()
    if how == "change":
        return await run.resume(other)
    new = await asking(await run.resume())
    await new.cancel()
    return await new.outcome()


@pytest.mark.rare
@pytest.mark.parametrize("how", ["undo", "resume", "change"])
async def test_an_undo_whose_session_has_ended_is_not_sent(fleet, shop, how):
    served = await shop()
    outcome = await take_back(await kept(fleet, served, buy, "tea"), how, "jam")
    outcome = await outcome.outcome() if how == "change" else outcome
    [call] = [each for _, each in walk(outcome) if each.effect == "undo-failed"]
    assert outcome.clean is False and "session with the server is gone" in call.detail
    assert served.names("cart") == [[None, ["tea"]]]


@pytest.mark.rare
@pytest.mark.parametrize("how", ["undo", "resume", "change"])
async def test_a_stateless_server_takes_a_later_undo(fleet, shop, tmp_path, how):
    served, one, other = await shop(stateless=True), tmp_path / "one", tmp_path / "other"
    run = await kept(fleet, served, save, str(one), has_session=False)
    assert one.exists()
    outcome = await take_back(run, how, str(other))
    if how == "change":
        await (await asking(outcome)).answer("yes")
        outcome = await outcome.outcome()
    assert (outcome.clean, one.exists(), other.exists()) == (True, False, how == "change")


@pytest.mark.parametrize(
    ("first", "seen"), [(tool("open", page="a"), "is gone"), (tool("page"), "None")]
)
async def test_no_call_builds_on_a_reused_one_whose_state_is_gone(fleet, shop, first, seen):
    served = await shop(read_only=["page"])
    new = await asking(await (await kept(fleet, served, look, first)).resume())
    await new.answer("yes")
    outcome = await new.outcome()
    assert outcome.children[0].reused and seen in outcome.result
