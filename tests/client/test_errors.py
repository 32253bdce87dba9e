"""Each kind of error that Temporal or its SDK really raises is taken for what it is."""

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.service import RPCError

import countermand
from countermand import Unavailable, UnknownRun, UsageError
from countermand.client import rpc
from countermand.ops.local_server import free_port


async def test_an_unknown_run_is_not_taken_for_an_unknown_namespace(fleet):
    with pytest.raises(UnknownRun):
        await (await fleet.client()).run("move-namespace-7").show()


async def test_an_unknown_namespace_is_not_taken_for_an_unknown_run(fleet):
    elsewhere = await Client.connect(fleet.temporal.address, namespace="absent")
    client = await countermand.connect(elsewhere, config={})
    with pytest.raises(RPCError):
        await rpc.describe(elsewhere, "a")
    for read in (client.run("a").show, client.run("a").audit, client.runs):
        with pytest.raises(UsageError, match="Check TEMPORAL_NAMESPACE"):
            await read()


async def test_a_server_that_is_down_is_an_outage_even_to_a_client_that_connects_when_used():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(Unavailable, match=r"cannot reach Temporal at .* \(connection refused\)"):
        await countermand.connect(target_host=address, config={})
    client = await countermand.connect(target_host=address, config={}, lazy=True)
    with pytest.raises(Unavailable, match=r"cannot reach Temporal at .* \(connection refused\)"):
        await client.run("a").show()
    with pytest.raises(RuntimeError) as bare:
        await client.temporal.count_workflows()
    assert rpc.is_outage(bare.value) and not rpc.is_outage(RuntimeError("a bug"))


async def test_a_payload_from_a_codec_that_the_client_lacks_is_named(fleet):
    client, sealed = await fleet.client(), Payload(metadata={"encoding": b"binary/sealed"})
    named = pytest.raises(UsageError, match="binary/sealed: give the workers' `codec`")
    with named, rpc.translated(client.temporal):
        await rpc.decode(client.temporal, "a", sealed)
