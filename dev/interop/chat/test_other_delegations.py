"""The same clients, against delegations that are no model's loop."""

import pytest

from countermand import Part
from countermand.gateway.app import Gateway, serving
from countermand.testing import Behaviour, SimulatedAgent, local_temporal
from tests.gateway.chat import delegations
from tests.support.fleet import Fleet, eventually
from tests.support.steps import book as book

pytestmark = [
    pytest.mark.rare,
    pytest.mark.timeout(900),
    pytest.mark.parametrize("protocol", ["ag-ui", "ai-sdk"]),
]


@pytest.fixture(scope="module")
async def gateway(tmp_path_factory):
    asks = Behaviour(reasoning="Hm.", chunks=["one ", Part(data={"n": 1})], then="ask")
    async with (
        local_temporal(ui_port=None) as temporal,
        SimulatedAgent(asks) as agent,
        Fleet(temporal, tmp_path_factory.mktemp("fleet"), {"agent": {"a2a": agent.url}}) as fleet,
    ):
        await fleet.serve(delegations)
        async with serving(Gateway(await fleet.client(), delegations.ALL), "127.0.0.1", 0) as url:
            yield url


async def test_an_agent_speaks_asks_and_goes_on(gateway, browser, protocol):
    tab = await browser.open(protocol, gateway, name="nested")
    assert len((await tab.after("send", "go"))["asked"]) == 1
    page = await tab.after("reply", "two")
    assert (page["text"], page["outcome"]["state"]) == ("Before. one two", "completed")


async def test_a_no_to_an_approval_of_no_tool_shows_what_was_undone(
    gateway, browser, book, protocol
):
    tab = await browser.open(protocol, gateway, name="in_a_step")
    charge = (await tab.after("send", "go"))["calls"][0]
    outcome = (await tab.after("answer", False))["outcome"]
    assert {"name": "charge", "effect": "undone", "toolCallId": charge["id"]} in outcome["steps"]
    assert book.log == ["+charge", "-charge"] and outcome["state"] == "canceled"


async def test_approvals_within_calls_and_then_a_failure(gateway, browser, book, protocol):
    book.failing.add("+b")
    tab = await browser.open(protocol, gateway, name="loop")
    await tab.after("send", "a? b?")
    await tab.after("answer", True)
    await tab.do("answer", True)

    async def failed():
        return "error" in (page := await tab.do("look")) and page

    page = await eventually(failed)
    assert "failed" in page["error"] and page["outcome"]["clean"] and book.log[-1] == "-a"
    assert [e["output"] for e in page["calls"] if e["name"] == "act"] == ["A", "It failed."]
