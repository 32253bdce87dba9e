"""Metrics, the latency objective and traces, from real workers."""

import re
from collections import Counter

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from ruamel.yaml import YAML
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from countermand.ops.local_server import free_port
from countermand.testing import Behaviour
from countermand.testing.loopback import Loopback
from dev.demos.bank import Fault
from tests.support.fleet import ROOT, eventually, shown

SERVED = "tests.support.served"


async def scrape(address):
    """Each of our series, summed over its labels, and the text."""
    async with httpx.AsyncClient(trust_env=False) as http:
        text = (await http.get(f"http://{address}/metrics")).text
    totals = Counter()
    for name, value in re.findall(r"^(\w+)(?:\{.*\})? (\S+)$", text, re.MULTILINE):
        totals[name] += float(value)
    return totals, text


@pytest.mark.heavy
@pytest.mark.rare
async def test_metrics_count_each_thing_once_and_the_alerts_name_real_ones(fleet, agent, bank):
    agent.behaviour = Behaviour(chunks=1, then="wait")
    agent.when = {"deaf": Behaviour(pace=0.2, usd="0.5", tokens=2, then="run", on_cancel="silence")}
    fleet.config["objective"] = {"stop": "1s", "settle": "1h"}
    bank.faults["void"] = Fault(refuse=True)
    address = f"127.0.0.1:{free_port()}"
    await fleet.spawn(SERVED, "--metrics", address)
    client = await fleet.client()
    orphan = await fleet.start("purchase", ["lost"])
    run = await fleet.start("purchase", ["prompt", "deaf"], grace=3)
    await agent.wait_for("replied", 3)
    # A report that found it closed would start its follow-up, and leave the sweep nothing.
    await shown(orphan, lambda outcome: outcome.artifacts)
    await run.cancel("a word of our own")
    await (await fleet.handle(orphan)).terminate()
    outcome = await run.outcome()
    bank.faults.clear()
    await eventually(client.sweep)
    await shown(orphan, lambda outcome: outcome.clean)
    # The UI's query replays the closed run.
    await (await fleet.handle(run)).query("__temporal_workflow_metadata")

    totals, text = await scrape(address)
    once = ["cancels", "unconfirmed_children", "failed_undos", "orphans", "objective_missed"]
    assert [totals[f"countermand_{name}_total"] for name in once] == [1] * len(once)
    assert totals["countermand_stop_latency_seconds_count"] == 1
    assert totals["countermand_agent_stop_latency_seconds_count"] == 2
    tokens = totals["countermand_tokens_after_cancel_total"]
    assert totals["countermand_microdollars_after_cancel_total"] == tokens * 250_000 > 0
    assert 'reason="other"' in text and 'agent="agent"' in text
    assert outcome.timing.missed == ["stop"]
    query = f"WorkflowId = '{run.id}' AND CountermandSlow = true AND CountermandClean = false"

    async def marked():
        return (await client.temporal.count_workflows(query)).count

    await eventually(marked)
    rules = YAML().load(ROOT / "docs/alerts.yml")["groups"][0]["rules"]
    named = {n for rule in rules for n in re.findall(r"(?:countermand|temporal)_\w+", rule["expr"])}
    assert named and named <= totals.keys()


@pytest.mark.heavy
async def test_a_trace_goes_from_the_caller_into_the_agent(fleet, agent, bank):
    spans, headers = [], []

    async def collect(request):
        export = ExportTraceServiceRequest.FromString(await request.body())
        spans.extend(s for r in export.resource_spans for c in r.scope_spans for s in c.spans)
        return Response()

    async def spy(scope, receive, send):
        headers.append(dict(scope["headers"]).get(b"traceparent"))
        await agent._serve(scope, receive, send)

    collector = Starlette(routes=[Route("/v1/traces", collect, methods=["POST"])])
    async with Loopback(collector) as otlp, Loopback(spy) as front:
        fleet.config["agents"]["agent"] = {"a2a": front.url, "dialect": "jsonrpc-1.0"}
        fleet.config["agents"]["agent"]["endpoint"] = front.url
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": otlp.url, "OTEL_SDK_DISABLED": "false"}
        done = await fleet.cli("run", f"{SERVED}:purchase", "--input", '["a"]', env=env)
    assert done.code == 0, done.err
    named = {span.name: span for span in spans}
    send, start = named["start agent"], named["StartWorkflow:purchase"]
    assert send.trace_id == start.trace_id
    ours = f"00-{send.trace_id.hex()}-{send.span_id.hex()}".encode()
    assert any(header and header.startswith(ours) for header in headers)
