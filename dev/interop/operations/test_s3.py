"""Large values in a real S3-compatible server, SeaweedFS."""

import asyncio
import contextlib
import subprocess

import boto3
import pytest
from botocore.exceptions import BotoCoreError, ClientError

from countermand.ops.local_server import free_port
from countermand.testing import Behaviour
from tests.support.fleet import eventually

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
async def bucket(program, tmp_path, monkeypatch):
    """The server's endpoint and a client of it, once the bucket "runs" takes writes."""
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret"}
    for name, value in {**keys, "AWS_EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(name, value)
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    command = [program("seaweedfs=4.18", "weed"), "server", f"-dir={tmp_path}", "-s3"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-volume.max=20", "-master.volumeSizeLimitMB=200"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (tmp_path / "weed.log").open("w") as log:
        server = subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log)
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    s3 = boto3.Session().client("s3", endpoint_url=endpoint, region_name="us-east-1")

    def ready():
        with contextlib.suppress(BotoCoreError, ClientError):
            s3.create_bucket(Bucket="runs")
        with contextlib.suppress(BotoCoreError, ClientError):
            return s3.put_object(Bucket="runs", Key="ready", Body=b"yes")

    try:
        await eventually(lambda: asyncio.to_thread(ready), 180)
        yield endpoint, s3
    finally:
        server.kill()
        server.wait()


async def test_an_artifact_goes_through_s3_from_a_worker_to_a_command(
    fleet, agent, bank, bucket, tmp_path
):
    endpoint, s3 = bucket
    fleet.config["store"] |= {"s3": "runs", "endpoint": endpoint, "region": "us-east-1"}
    agent.behaviour = Behaviour(chunks=5, chunk_size=10**6, then="wait")
    await fleet.spawn("tests.support.served")
    run = await fleet.start("purchase", ["big"])
    await agent.wait_for("chunk", 5)
    await run.cancel()
    assert (await run.outcome()).clean and bank.balance == 0

    assert (await fleet.cli("artifacts", run.id, "--out", tmp_path / "out")).code == 0
    same = (tmp_path / "out/big/result.partial.txt").read_text() == "".join(
        entry.detail for entry in agent.entries("chunk")
    )
    assert same and not (tmp_path / "store").exists()
    stored = s3.list_objects_v2(Bucket="runs", Prefix="countermand/")["Contents"]
    assert max(each["Size"] for each in stored) > 5 * 10**6

    for each in stored:
        s3.delete_object(Bucket="runs", Key=each["Key"])
    done = await fleet.cli("artifacts", run.id, "--out", tmp_path / "again")
    assert done.code == 1 and "cannot read from the S3 bucket runs" in done.err
