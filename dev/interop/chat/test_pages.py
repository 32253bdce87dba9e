"""The real `@ag-ui/client` and `ai` packages, against the manual's app and a gateway beside it.

Each test has a tab of each protocol at work side by side. SQLite and the model keep the logs.
"""

import asyncio
import itertools
import json

import httpx
import pytest

from countermand.testing import Turn
from tests.support.fleet import eventually

PROTOCOLS = ("ag-ui", "ai-sdk")

# The first test also installs the clients.
pytestmark = pytest.mark.timeout(900)


def obedient(messages):
    """A message is a list of turns, in JSON. Once those are used up, the model says "Done."."""
    last = max(n for n, each in enumerate(messages) if each.get("role") == "user")
    later = [
        each.get("type") == "function_call_output" or each.get("role") == "tool"
        for each in messages[last:]
    ]
    taken = sum(now and not before for before, now in itertools.pairwise(later))
    turns = json.loads(messages[last]["content"])
    return Turn(**turns[taken]) if taken < len(turns) else Turn("Done.")


def script(*turns):
    return json.dumps(turns)


def move(address, text="Moving. "):
    return {"text": text, "calls": [("change_address", {"address": address})]}


def credit(*amounts):
    return {"calls": [("give_credit", {"dollars": each}) for each in amounts]}


def heard(shop, word):
    """The model's last request that has this word in it."""
    requests = (json.dumps(entry.detail) for entry in reversed(shop.model.entries("send")))
    return next(each for each in requests if word in each)


def outputs(page):
    return [call.get("output") for call in page["calls"]]


@pytest.fixture
def in_both(shop, browser):
    shop.model.choose = obedient

    async def play(scene):
        async with asyncio.TaskGroup() as tabs:
            for protocol in PROTOCOLS:
                tabs.create_task(scene(await browser.open(protocol, shop.app), protocol))
        assert not shop.model.entries("failed")

    return play


async def test_several_turns_go_on_at_another_gateway_and_the_last_is_regenerated(
    shop, browser, in_both
):
    async def scene(tab, name):
        page = await tab.after("send", script(move(f"{name} road")))
        assert (page["text"], outputs(page)) == (
            "Moving. Done.",
            [f"Orders now go to {name} road."],
        )
        assert page["calls"][0]["input"] == {"address": f"{name} road"} and page["outcome"]["clean"]

        forged = json.loads(json.dumps(page["messages"]).replace("Orders now", "FORGED"))
        tab = await browser.open(name, shop.gateway, tab.chat, forged)
        page = await tab.after("send", script(move(f"{name} lane")))
        assert f"Orders now go to {name} road." in heard(shop, f"{name} lane")
        again = await tab.after("regenerate")
        assert again["text"] == page["text"] and len(again["messages"]) == len(page["messages"])
        assert again["outcome"]["id"] != page["outcome"]["id"]
        assert "You help" not in json.dumps(again)

    await in_both(scene)
    assert sorted(shop.standing()) == [f"{p} {way}" for p in PROTOCOLS for way in ("lane", "road")]
    assert not any("FORGED" in json.dumps(entry.detail) for entry in shop.model.entries("send"))


async def test_a_stop_in_the_middle_of_a_tool_undoes_it_and_the_next_turn_knows(shop, in_both):
    stopped = asyncio.Barrier(len(PROTOCOLS))

    async def scene(tab, name):
        await tab.do("send", script(move(f"{name} road"), move("never")))
        [call] = (await tab.shows(lambda page: page["calls"]))["calls"]
        await tab.do("stop")

        async def is_canceling():
            await asyncio.sleep(0.2)
            url = f"{shop.gateway}/{name}/support/{tab.chat}/outcome"
            return (await http.get(url)).json()["state"] == "canceling"

        await eventually(is_canceling)
        await stopped.wait()
        db.rollback()
        outcome = await tab.do("outcome")
        assert (outcome["state"], outcome["clean"]) == ("canceled", True)
        undone = {"name": "change_address", "effect": "undone", "toolCallId": call["id"]}
        assert outcome["steps"][1:] == [undone]
        await tab.after("send", script({"text": f"What now, {name}?"}))
        assert "undone" in heard(shop, f"What now, {name}?")

    headers = {"Authorization": "Bearer ann-token"}
    async with httpx.AsyncClient(headers=headers, trust_env=False, timeout=60) as http:
        with shop.database() as db:
            db.execute("BEGIN IMMEDIATE")  # The tool's write waits for this.
            await in_both(scene)
            assert db.execute("SELECT count(*), count(user) FROM changes").fetchone() == (2, 0)


async def test_a_reload_in_the_middle_of_an_answer_goes_on_at_another_gateway(
    shop, browser, in_both
):
    back = asyncio.Barrier(len(PROTOCOLS))

    async def scene(tab, name):
        await tab.do("send", script(move(name), {"text": "One two three.", "hold": True}))
        await tab.shows(lambda page: "three" in page["text"])
        if name == "ag-ui":  # It may also send its request again, with half an answer in hand.
            await tab.do("stop")
            await tab.shows()
            await tab.do("retry")
            await asyncio.sleep(0.5)
            assert (await tab.shows(lambda page: "three" in page["text"]))["text"].count("One") == 1
        tab = await tab.reload(shop.gateway)
        await tab.shows(lambda page: "three" in page["text"])

        # A Stop that comes later than the reload has taken effect, so the reload's time is up too.
        later = await browser.open(name, shop.app)
        await later.do("send", script({"text": "Wait.", "hold": True}))
        await later.shows(lambda page: page["text"])
        await later.do("stop")
        assert (await later.do("outcome"))["state"] == "canceled"

        await back.wait()
        shop.model.release()
        page = await tab.shows()
        assert (page["text"], len(page["calls"])) == ("Moving. One two three.", 1)
        assert page["outcome"]["state"] == "completed"

    await in_both(scene)
    assert (
        sorted(shop.standing()) == list(PROTOCOLS) and len(shop.model.entries("disconnected")) == 2
    )


async def test_an_approval_survives_a_reload_and_a_no_lets_the_agent_go_on(shop, in_both):
    async def scene(tab, name):
        first = 10 * (1 + PROTOCOLS.index(name))
        page = await tab.after("send", script(credit(first, first + 1), credit(99), credit(98)))
        assert page["asked"] == [call["id"] for call in page["calls"]] and len(page["asked"]) == 2
        assert first not in shop.standing()

        tab = await tab.reload(shop.gateway)
        await tab.shows(lambda now: now["asked"] == page["asked"] and not now["busy"])
        await tab.after("answer", True)
        page = await tab.after("answer", False)
        credited = [f"Credited ${first}.", f"Credited ${first + 1}."]
        assert outputs(page) == [*credited, "It was declined.", None]
        assert "as I said" in heard(shop, f"${first}.")

        if name == "ag-ui":
            page = await tab.after("answer", True, {"dollars": 5})
            assert "Credited $5." in outputs(page)[-1]
        assert (await tab.after("send", script()))["text"] == "Done."

    await in_both(scene)
    assert sorted(shop.standing()) == [5, 10, 11, 20, 21]


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_refusal_reaches_the_page_and_the_model_hears_nothing(shop, browser, protocol):
    for token, text, cause in (("stale", "[]", "sign in first"), ("ann-token", " ", "has no text")):
        tab = await browser.open(protocol, shop.app, token=token)
        await tab.do("send", text)

        async def error(tab=tab):
            return (await tab.do("look")).get("error")

        assert cause in await eventually(error)
    assert not shop.model.entries("send")
