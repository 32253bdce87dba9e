"""Changed arguments come through a gateway from whoever could give a yes there."""

import pytest
from mcp import types

from tests.gateway import delegations
from tests.gateway.harness import message, said, state
from tests.gateway.mcp import delegations as mcp_delegations
from tests.gateway.mcp import hosts as mcp
from tests.gateway.mcp.conftest import hosts  # noqa: F401
from tests.step import test_approvals
from tests.step.test_approvals import refunds

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
async def served(monkeypatch):
    for module in (delegations, mcp_delegations):
        monkeypatch.setattr(module, "ALL", [refunds])


async def test_an_a2a_caller_edits_a_call(site, fleet, book):
    await fleet.serve(test_approvals)
    await site.open(worker=False)
    desk = site.caller("refunds")
    task = await desk.send(["workflow", [80]])
    assert state(task) == "input_required" and "80" in said(task)
    misfit = message({"amount": "lots"}, taskId=task["id"])
    assert (await desk.refused("SendMessage", message=misfit)).code == -32602
    assert "Done" in said(await desk.send({"amount": 60}, taskId=task["id"]))
    assert book.log == ["+A 60"]


async def test_an_mcp_hosts_user_edits_a_call_and_its_model_cannot(hosts, fleet, book):  # noqa: F811
    await fleet.serve(test_approvals)
    await hosts.open(worker=False)
    async with hosts.over_http() as host:
        run = await fleet.start(refunds, ("workflow", [80]))
        await test_approvals.asked(run, "80")
        refused = await host.call_tool("answer", {"id": run.id, "value": {"amount": 1}})
        assert "Only a person" in mcp.said(refused) and not book.log
    form = {"answer": "yes", "arguments": '{"amount": 60}', "note": ""}
    user = mcp.User(types.ElicitResult(action="accept", content=form), mcp.accept("done"))
    async with hosts.over_http(user=user) as host:
        await host.call_tool("status", {"id": run.id})
    assert "arguments" in user.forms[0].requested_schema["properties"] and book.log == ["+A 60"]
