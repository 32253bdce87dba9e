"""An MCP server's tools in each real framework, judged by what the model and the server got."""

import json
from importlib import import_module

import pytest

from countermand.testing import Turn
from tests.agents.mcp.servers import SHOP
from tests.frameworks.planners.tools import SHOP as SHOPS_LISTING
from tests.frameworks.test_loops import ENDLESS, FRAMEWORKS, PLANNERS

pytestmark = pytest.mark.heavy


@pytest.fixture(params=FRAMEWORKS)
def plan(request, model, fleet, tmp_path):
    fleet.config["agents"]["shop"] = {"mcp": [*SHOP, str(tmp_path / "log")]}
    return import_module(f"{PLANNERS}.{request.param}").plan


async def told_and_outcome(fleet, plan, model, *calls):
    model.turns = [Turn(calls=calls), ENDLESS]
    run = await fleet.start(plan, "go")
    await model.wait_for("send", 2, timeout=30)
    await run.cancel()
    return json.dumps(model.entries("send")[-1].detail), await run.outcome()


async def test_the_model_gets_all_of_a_result_and_the_server_all_the_arguments(
    fleet, plan, model, tmp_path
):
    given = {"word": "Ünï", "config": {"a": None}, "self": 1, "run_manager": 2}
    told, outcome = await told_and_outcome(fleet, plan, model, ("report", {}), ("echo", given))
    for piece in ("a summary", "row-17", "base64,aW1hZ2U=", "file:///all.csv", "every row"):
        assert piece in told
    assert [json.loads(line)[1] for line in (tmp_path / "log").open() if "given" in line] == [given]
    assert outcome.clean and json.dumps(SHOPS_LISTING["tools"][0]["inputSchema"]) in told


async def test_a_refusal_is_not_undone_and_an_undeclared_tool_is_unknown(
    fleet, plan, model, tmp_path
):
    (older := tmp_path / "older").touch()
    calls = ("create", {"path": str(older)}), ("open", {"page": "a"}), ("add", {"item": "tea"})
    told, outcome = await told_and_outcome(fleet, plan, model, *calls)
    assert "it already exists" in told and older.exists() and not outcome.clean
    left = {child.name: child.effect for child in outcome.children}
    assert left == {"create": "unknown", "open": "unknown", "add": "irreversible"}
