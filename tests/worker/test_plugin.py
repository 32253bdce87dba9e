"""Countermand inside a program that has a Temporal client and worker of its own."""

import dataclasses

import pytest
from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Worker, WorkerTuner

import countermand
from countermand import CountermandPlugin, Saga, delegation
from countermand.testing import Behaviour, local_temporal
from tests.support.fleet import Fleet, eventually, shown
from tests.support.steps import ask, do


class Scrambler(PayloadCodec):
    async def encode(self, payloads):
        metadata = {"encoding": b"scrambled"}
        return [Payload(metadata=metadata, data=p.SerializeToString()[::-1]) for p in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(payload.data[::-1]) for payload in payloads]


class Spy(Interceptor):
    def __init__(self):
        self.seen = set()

    def intercept_activity(self, next):
        seen = self.seen

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                seen.add(activity.info().activity_type)
                return await super().execute_activity(input)

        return Inbound(next)


@workflow.defn(sandboxed=False)
class Theirs:
    @workflow.run
    async def run(self) -> str:
        return "theirs"


@delegation
async def secret(saga: Saga, word: str) -> bool:
    await do(saga, "a")
    saga.emit("large", word * 50_000)
    await saga.delegate("agent", word)
    return workflow.unsafe.in_sandbox()


@pytest.mark.parametrize("where", ["client", "worker"])
@pytest.mark.heavy
async def test_the_plugin_keeps_a_codec_interceptors_and_workflows(fleet, agent, book, where):
    plugins = {where: [CountermandPlugin(config=fleet.config_file)]}
    converter = dataclasses.replace(DataConverter.default, payload_codec=Scrambler())
    temporal = await Client.connect(
        fleet.temporal.address, data_converter=converter, plugins=plugins.get("client", [])
    )
    client = await countermand.connect(temporal, task_queue=fleet.queue, config=fleet.config_file)
    async with Worker(
        temporal,
        task_queue=fleet.queue,
        workflows=[Theirs, secret],
        interceptors=[spy := Spy()],
        plugins=plugins.get("worker", []),
    ):
        theirs = await temporal.execute_workflow(Theirs.run, id=fleet.queue, task_queue=fleet.queue)
        assert theirs == "theirs"
        with pytest.raises(countermand.UnknownRun, match="not a delegation"):
            await client.run(fleet.queue).show()
        assert (await (await client.start(secret, "open")).outcome()).result is True
        agent.behaviour = Behaviour(chunks=["hush"], then="wait")
        run = await client.start(secret, "hush")
        await shown(run, lambda outcome: len(outcome.artifacts) == 2)
        await run.cancel()
        assert (await run.outcome()).clean and not agent.working
    assert [artifact.text for artifact in await run.artifacts()] == ["hush" * 50_000, "hush"]
    assert spy.seen >= {"act", "revert", "countermand.attend", "countermand.stop"}
    history = await temporal.get_workflow_handle(run.id).fetch_history()
    assert not any(b"hush" in event.SerializeToString() for event in history.events)
    stored = [path.read_bytes() for path in (fleet.folder / "store").glob("*/*")]
    assert stored and not any(b"hush" in content for content in stored)

    assert "`codec` in the config" in (await fleet.cli("show", run.id)).err
    coded = fleet.folder / "coded.yaml"
    coded.write_text(f"codec: {__name__}:Scrambler\nstore: {{folder: store}}")
    assert (await fleet.cli("show", run.id, "--config", coded, "--json")).json["clean"]


@pytest.mark.heavy
@pytest.mark.rare
async def test_commands_use_the_plugins_in_the_modules_that_they_serve(fleet):
    module, id = "tests.worker.with_plugin", f"{fleet.queue}-1"
    done = await fleet.cli("run", f"{module}:inflating", "--input", '"hush"', "--id", id, "--json")
    assert (done.code, done.json["result"]) == (0, 400_000)
    stored = [path.read_bytes() for path in (fleet.folder / "store").glob("*/*")]
    assert stored and not any(b"hushhush" in content for content in stored)
    assert (await fleet.cli("replay", module, "--id", id, "--json")).json["broken"] == []


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({}, 32),
        ({"max_concurrent_workflow_tasks": 200}, 200),
        ({"tuner": WorkerTuner.create_fixed()}, None),
    ],
)
async def test_a_worker_takes_few_workflow_tasks_unless_it_has_a_limit_of_its_own(
    fleet, options, limit
):
    plugin = CountermandPlugin(config=fleet.config_file)
    temporal = await fleet.temporal.connect()
    async with Worker(
        temporal, task_queue=fleet.queue, workflows=[Theirs], plugins=[plugin], **options
    ) as worker:
        assert await temporal.execute_workflow(Theirs.run, id=fleet.queue, task_queue=fleet.queue)
    assert worker.config(active_config=True)["max_concurrent_workflow_tasks"] == limit


@delegation
async def simple(saga: Saga) -> None:
    await ask(saga, "task")


@pytest.mark.heavy
async def test_runs_work_where_search_attributes_cannot_be_registered(agent, tmp_path):
    async with (
        local_temporal(ui_port=None, searchable=False) as temporal,
        Fleet(temporal, tmp_path, {"agent": {"a2a": agent.url}}) as fleet,
    ):
        await take_every_keyword(await temporal.connect())
        agent.behaviour = Behaviour(then="wait")
        run = await fleet.start(simple)
        await agent.wait_for("replied")
        await run.cancel()
        assert (await run.outcome()).clean
        client = await fleet.client()
        assert [r.id for r in await eventually(lambda: client.runs(state="canceled"))] == [run.id]
        done = await fleet.cli("doctor")
        assert done.code == 1 and "temporal operator search-attribute create" in done.out


async def take_every_keyword(client):
    """A namespace on SQL has room for ten."""
    keyword = IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD
    request = AddSearchAttributesRequest(
        namespace=client.namespace, search_attributes={f"Taken{n}": keyword for n in range(10)}
    )
    await client.operator_service.add_search_attributes(request)
