"""A store in an S3 bucket."""

import asyncio
import importlib.util
from functools import cached_property
from typing import Any

from countermand.model.errors import ConfigError
from countermand.settings.config import StoreSettings
from countermand.settings.store.content import Area, Stored
from countermand.settings.store.users import SharedStore


class Bucket(SharedStore):
    def __init__(self, settings: StoreSettings) -> None:
        if importlib.util.find_spec("boto3") is None:
            raise ConfigError("store.s3 needs the s3 extra: install countermand[s3]")
        super().__init__()
        self._settings = settings

    def __str__(self) -> str:
        return f"the S3 bucket {self._settings.s3}"

    def name(self) -> str:
        return "countermand.s3"

    @cached_property
    def _client(self) -> Any:
        # A blocking client in threads, because a converter has no moment at which to close one.
        import boto3

        return boto3.Session().client(
            "s3", endpoint_url=self._settings.endpoint, region_name=self._settings.region
        )

    def is_missing(self, error: Exception) -> bool:
        return type(error).__name__ == "NoSuchKey"  # Each of boto3's clients has its own class.

    def may_be_missing(self, error: Exception) -> bool:
        """S3 refuses a missing key to those who may not list."""
        code = (getattr(error, "response", None) or {}).get("Error", {}).get("Code")
        return self.is_missing(error) or code == "AccessDenied"

    def advice(self, error: Exception) -> str:
        if self.is_missing(error) or not self.may_be_missing(error):
            return super().advice(error)
        return (
            "; allow s3:GetObject, and s3:ListBucket on the bucket: without that, S3 refuses a "
            "missing key too, and a run waits for a lost value for ever"
        )

    def _object(self, name: str, area: Area) -> dict[str, Any]:
        prefix = f"countermand/{area}/" if area else "countermand/"
        return {"Bucket": self._settings.s3, "Key": prefix + name}

    async def put(self, name: str, content: bytes, area: Area = "") -> None:
        where = self._object(name, area)
        await asyncio.to_thread(lambda: self._client.put_object(**where, Body=content))

    async def get(self, name: str, area: Area = "") -> bytes:
        where = self._object(name, area)
        reply = await asyncio.to_thread(lambda: self._client.get_object(**where))
        return bytes(await asyncio.to_thread(reply["Body"].read))

    async def contents(self, area: Area) -> list[Stored]:
        return await asyncio.to_thread(self._list, self._object("", area)["Key"])

    async def has_values(self) -> bool:
        where = {"Bucket": self._settings.s3, "Prefix": "countermand/", "Delimiter": "/"}
        try:
            reply = await asyncio.to_thread(lambda: self._client.list_objects_v2(**where))
        except self._client.exceptions.ClientError:
            return True  # A writer need not be allowed to list.
        return bool(reply.get("Contents"))

    async def move(self, name: str, source: Area, target: Area) -> None:
        old, new = self._object(name, source), self._object(name, target)
        await asyncio.to_thread(lambda: self._client.copy_object(**new, CopySource=old))
        await self.delete(name, source)

    async def delete(self, name: str, area: Area) -> None:
        where = self._object(name, area)
        await asyncio.to_thread(lambda: self._client.delete_object(**where))

    def _list(self, prefix: str) -> list[Stored]:
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._settings.s3, Prefix=prefix, Delimiter="/"
        )
        return [
            Stored(name, each["Size"], each["LastModified"].timestamp())
            for page in pages
            for each in page.get("Contents", ())
            if (name := each["Key"].removeprefix(prefix))
        ]
