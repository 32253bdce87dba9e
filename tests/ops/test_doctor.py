"""What `doctor` says of a server that is too old, and of a bucket that hides what is missing."""

import io

import pytest
from botocore.exceptions import ClientError
from temporalio.api.workflowservice.v1 import GetSystemInfoResponse
from temporalio.service import WorkflowService

from countermand.ops import doctor
from countermand.settings.store.bucket import Bucket


@pytest.mark.parametrize(
    ("version", "ok"),
    [("1.27.4", False), ("1.9.2", False), ("1.28.0", True), ("1.32.0-160.2", True), ("", True)],
)
async def test_a_server_that_is_too_old_fails(fleet, monkeypatch, version, ok):
    async def system_info(*_, **__):
        return GetSystemInfoResponse(server_version=version)

    client = await fleet.client()
    monkeypatch.setattr(WorkflowService, "get_system_info", system_info)
    check = await doctor._check("", doctor._server_version(client))
    assert check.ok == ok and version in check.detail and "1.28" in check.detail
    assert ("Worker Versioning" in check.detail) == (version == "1.28.0")


class S3:
    """As AWS answers for a missing key, with and without the right to list."""

    class exceptions:
        ClientError = ClientError

    class NoSuchKey(ClientError):
        pass

    def __init__(self, may_list):
        self.may_list, self.objects = may_list, {}

    def put_object(self, Bucket, Key, Body):
        self.objects[Key] = Body

    def delete_object(self, Bucket, Key):
        self.objects.pop(Key, None)

    def get_object(self, Bucket, Key):
        if Key in self.objects:
            return {"Body": io.BytesIO(self.objects[Key])}
        self.list_objects_v2()
        raise self.NoSuchKey({"Error": {"Code": "NoSuchKey"}}, "GetObject")

    def list_objects_v2(self, **_):
        if not self.may_list:
            raise ClientError({"Error": {"Code": "AccessDenied"}}, "GetObject")
        return {}


@pytest.mark.parametrize("may_list", [True, False])
async def test_a_bucket_that_refuses_a_missing_key_fails(fleet, monkeypatch, may_list):
    fleet.config["store"] = {"s3": "runs"}
    monkeypatch.setattr(Bucket, "_client", S3(may_list))
    check = await doctor._check("", doctor._store(await fleet.client()))
    assert (check.ok, "s3:ListBucket" in check.detail) == (may_list, not may_list)
