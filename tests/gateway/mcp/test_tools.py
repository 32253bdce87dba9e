"""Schemas, results and bad calls."""

import json

import pytest
from jsonschema import validate
from mcp import MCPError

import countermand
from countermand.client import listing_lag
from countermand.ops.local_server import free_port
from tests.gateway.mcp.hosts import Progress, said


async def test_a_delegations_types_are_its_schemas_and_its_outcome_is_its_result(hosts, era):
    node, progress = {"name": "a", "below": [{"name": "b", "below": []}]}, Progress()
    async with hosts.over_http(era) as host:
        tools = {tool.name: tool for tool in (await host.list_tools()).tools}
        assert tools["order"].description.startswith("Order something.")
        assert tools["order"].input_schema["required"] == ["item", "count"]
        assert tools["relay"].input_schema["properties"] == {"text": {"type": "string"}}
        assert {"type": "integer"} in tools["count"].output_schema["properties"]["result"]["anyOf"]
        for name, arguments, expected in [
            ("count", node, 2),
            ("first", {"nodes": [node]}, node),
            ("first", {}, None),
            ("echo", {"value": [2**62, "\u2028"]}, [2**62, "\u2028"]),
            ("status_", {}, "the delegation, not the tool"),
        ]:
            validate(arguments, tools[name].input_schema)
            result = await host.call_tool(name, arguments)
            assert (result.is_error, result.structured_content["result"]) == (False, expected)

        result = await host.call_tool("order", {"item": "tea", "count": 2}, None, progress)
        run = await hosts.run(await progress.run_id())
        assert result.structured_content == (await run.outcome()).model_dump(mode="json")
        assert json.loads(result.content[1].text) == result.structured_content
        assert said(result) == f"Run {run.id}: completed, clean."
        assert progress.messages[1:] == ["packing"] and progress.numbers == [1, 2]

        failed = await host.call_tool("broken")
        assert failed.is_error and "it broke" in said(failed)

        mistyped = await host.call_tool("mistyped")
        assert "not of its declared type" in said(mistyped)
        assert json.loads(mistyped.content[1].text)["result"] == "seven"


async def test_a_bad_call_is_told_its_fault_and_starts_nothing(hosts, era, fleet):
    await hosts.open(worker=False)
    deep = json.loads("[" * 70 + "]" * 70)
    async with hosts.over_http(era) as host:
        for name, arguments, fault in [
            ("order", {"item": "tea", "count": "many"}, "invalid input for order: count: "),
            ("relay", {"txet": "hi"}, "takes one argument, 'text', and was given 'txet'"),
            ("relay", {}, "takes one argument, 'text', and was given none"),
            ("broken", {"now": True}, "takes no arguments"),
            ("echo", {"value": deep}, "nested more than 64 levels"),
            ("status", {}, "id: Field required"),
            ("cancel", {"id": "nobody"}, "there is no run 'nobody' of yours"),
            ("answer", {"id": "\n", "value": 1}, "cannot be an id"),
        ]:
            result = await host.call_tool(name, arguments)
            assert result.is_error and fault in said(result)
        with pytest.raises(
            MCPError, match="no tool called 'fanout'; use one of: approval"
        ) as error:
            await host.call_tool("fanout")
        assert error.value.code == -32602
        with pytest.raises(MCPError, match="max_body_bytes"):
            await host.call_tool("relay", {"text": "x" * 2**20})
    temporal = (await fleet.client()).temporal
    await listing_lag.catch_up_to_now(temporal)
    assert (await temporal.count_workflows(f"TaskQueue = '{fleet.queue}'")).count == 0


@pytest.mark.parametrize(
    "size", [200_000, pytest.param(50_000_000, marks=[pytest.mark.heavy, pytest.mark.rare])]
)
async def test_a_result_too_large_for_a_host_is_left_out_and_can_be_read_whole(hosts, size):
    async with hosts.over_http() as host:
        result = await host.call_tool("flood", {"size": size})
        outcome = result.structured_content
        assert (result.is_error, outcome["state"], outcome["result"]) == (False, "completed", None)
        uri = f"countermand://runs/{outcome['id']}"
        assert f"`result` is left out, as it takes {size + 2:,} bytes" in said(result)
        assert uri in said(result)
        [whole] = (await host.read_resource(uri)).contents
    assert json.loads(whole.text)["result"] == "é" * (size // 2)


async def test_with_temporal_down_a_call_says_so_and_names_no_address(hosts, fleet):
    client = await countermand.connect(
        target_host=f"127.0.0.1:{free_port()}", lazy=True, config=fleet.config_file
    )
    await hosts.open(worker=False, client=client)
    async with hosts.over_http() as host:
        result = await host.call_tool("relay", {"text": "hi"})
    assert result.is_error and "127.0.0.1" not in said(result)
    assert said(result).startswith("Temporal or the store cannot be reached. The run relay-")
