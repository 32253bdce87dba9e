"""A canceled child's ledger reaches its parent, and whoever reads the parent's history."""

import asyncio
import dataclasses
import threading

import pytest
from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec, WithSerializationContext
from temporalio.worker import ActivityInboundInterceptor, Interceptor

import countermand
from countermand import Saga, delegation
from countermand.client.history.reader import History
from countermand.model import names, winddown
from countermand.model.outcome import Outcome, outcome_of
from countermand.saga import children as parent_link
from countermand.worker.serve import running
from tests.support.fleet import effects, eventually
from tests.support.steps import do


@delegation
async def twig(saga: Saga, name: str) -> None:
    for piece in range(3):
        saga.emit(f"piece-{piece}", name * 50_000)  # Each stays inline; together they do not.
    await do(saga, name)
    await asyncio.Event().wait()


@delegation
async def bough(saga: Saga) -> None:
    await saga.gather(*(saga.delegate(twig, name, name=name) for name in "abc"))


class Bound(PayloadCodec, WithSerializationContext):
    """Decodes only in the context that encoded, as a codec with a key for each workflow does."""

    def __init__(self, context=None):
        fields = ("workflow_id", "activity_type", "activity_task_queue", "is_local")
        self.mark = repr([getattr(context, field, None) for field in fields]).encode()

    def with_context(self, context):
        return Bound(context)

    async def encode(self, payloads):
        metadata = {"encoding": b"bound", "to": self.mark}
        return [Payload(metadata=metadata, data=each.SerializeToString()) for each in payloads]

    async def decode(self, payloads):
        assert all(each.metadata["to"] == self.mark for each in payloads)
        return [Payload.FromString(each.data) for each in payloads]


class Hinder(Interceptor):
    def __init__(self, way):
        self.way = way

    def intercept_activity(self, next):
        way = self.way

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                if activity.info().activity_type == names.COLLECT:
                    if way == "local one hangs" and activity.info().is_local:
                        await asyncio.Event().wait()
                    if way == "forgotten":
                        input.args = [dict.fromkeys(input.args[0], "no such run")]
                return await super().execute_activity(input)

        return Inbound(next)


async def as_it_closed(client, run):
    """Its Outcome before any follow-up, which its history must agree with."""
    closed = await client.temporal.get_workflow_handle(run.id).describe()
    settled = Outcome.model_validate(await closed.memo_value(names.OUTCOME))
    assert settled == outcome_of((await History(client.temporal, run.id).read()).ledger)
    return settled


@pytest.mark.parametrize("way", ["local", "local one hangs", "in batches", "forgotten"])
async def test_a_parent_settles_on_its_childrens_ledgers_or_as_unclean(
    fleet, book, monkeypatch, way
):
    if way == "in batches":
        monkeypatch.setattr(parent_link, "_LOCAL_BATCH", 0)
        monkeypatch.setattr(parent_link, "_BATCH", 2)
    converter = dataclasses.replace(DataConverter.default, payload_codec=Bound())
    temporal = await Client.connect(fleet.temporal.address, data_converter=converter)
    client = await countermand.connect(temporal, task_queue=fleet.queue, config=fleet.config_file)
    async with running(client, [bough], interceptors=[Hinder(way)]):
        run = await client.start(bough)
        await book.reached("+a", "+b", "+c")
        await run.cancel()
        await run.outcome()
    settled = await as_it_closed(client, run)
    assert {"-a", "-b", "-c"} <= set(book.log)
    if way == "forgotten":
        assert not settled.clean and "no Outcome" in settled.children[0].detail
    else:
        assert settled.clean and len(settled.artifacts) == 9


AWAY, BACK = threading.Event(), threading.Event()


@delegation
async def absent(saga: Saga) -> None:
    await do(saga, "pay", wait_for_clean=True)
    try:
        await saga.delegate(twig, "a")
    finally:
        await asyncio.sleep(0.1)
        AWAY.set()
        BACK.wait(60)  # As if it had no worker for a while.


async def test_a_child_that_closed_in_time_counts_though_its_parent_was_away(
    fleet, book, monkeypatch
):
    monkeypatch.setattr(winddown, "CHILD_SLACK", 0)
    book.hold("-a")
    run, client = await fleet.start(absent, grace=2), await fleet.client()
    try:
        await book.reached("+a")
        await run.cancel()
        await eventually(AWAY.is_set)
        book.release()
        await client.run(f"{run.id}/twig").outcome()
        await asyncio.sleep(2.5)  # The grace runs out.
    finally:
        BACK.set()
    await run.outcome()
    settled = await as_it_closed(client, run)
    assert (settled.clean, effects(settled), len(settled.artifacts)) == (True, {"pay": "undone"}, 3)
