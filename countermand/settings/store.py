"""Where Temporal's external storage keeps large values: a folder, or an S3 bucket."""

import asyncio
import hashlib
import importlib.util
import os
import re
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    ExternalStorage,
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
)

from countermand.model import limits
from countermand.model.errors import ConfigError, Lost, Unavailable, describe
from countermand.settings.config import StoreSettings


def storage(settings: StoreSettings) -> ExternalStorage:
    """New values go to the bucket if there is one. Those already in the folder stay readable."""
    drivers: list[ContentStore] = [Folder(settings.folder or data_folder() / "store")]
    if settings.s3 is not None:
        drivers.append(Bucket(settings))
    return ExternalStorage(
        drivers=drivers,
        driver_selector=lambda context, payload: drivers[-1],
        payload_size_threshold=limits.INLINE_BYTES,
    )


def data_folder() -> Path:
    """The same for all of one user's processes, whatever folder each was started in."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "countermand"


class ContentStore(StorageDriver):
    """Keeps each value under its SHA-256, so a write can be repeated and a read checked."""

    async def put(self, digest: str, content: bytes) -> None:
        raise NotImplementedError

    async def get(self, digest: str) -> bytes:
        raise NotImplementedError

    def is_missing(self, error: Exception) -> bool:
        return isinstance(error, FileNotFoundError)

    async def store(
        self, context: StorageDriverStoreContext, payloads: Sequence[Payload]
    ) -> list[StorageDriverClaim]:
        claims = []
        for payload in payloads:
            content = payload.SerializeToString(deterministic=True)
            digest = hashlib.sha256(content).hexdigest()
            try:
                await self.put(digest, content)
            except Exception as error:
                raise Unavailable(f"cannot write to {self}: {describe(error)}") from None
            claims.append(StorageDriverClaim({"sha256": digest}))
        return claims

    async def retrieve(
        self, context: StorageDriverRetrieveContext, claims: Sequence[StorageDriverClaim]
    ) -> list[Payload]:
        return [await self._fetch(claim.claim_data.get("sha256", "")) for claim in claims]

    async def _fetch(self, digest: str) -> Payload:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise Unavailable(f"a reference into {self} is malformed")
        try:
            content = await self.get(digest)
        except Exception as error:
            raise (Lost if self.is_missing(error) else Unavailable)(
                f"cannot read from {self}: {describe(error)}; "
                "every worker and client needs the same `store` in its config"
            ) from None
        if hashlib.sha256(content).hexdigest() != digest:
            raise Lost(f"{digest} in {self} is damaged; restore it from a backup")
        return Payload.FromString(content)


class Folder(ContentStore):
    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return f"the store in {self._path}"

    def name(self) -> str:
        return "countermand.folder"

    async def put(self, digest: str, content: bytes) -> None:
        await asyncio.to_thread(self._write, self._path / digest[:2] / digest, content)

    async def get(self, digest: str) -> bytes:
        return await asyncio.to_thread((self._path / digest[:2] / digest).read_bytes)

    def _write(self, path: Path, content: bytes) -> None:
        if path.exists():
            path.touch()  # So that pruning by age spares what a new run refers to.
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            with (draft := Path(scratch, "draft")).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)


class Bucket(ContentStore):
    def __init__(self, settings: StoreSettings) -> None:
        if importlib.util.find_spec("boto3") is None:
            raise ConfigError("store.s3 needs the s3 extra: install countermand[s3]")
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

    def _object(self, digest: str) -> dict[str, Any]:
        return {"Bucket": self._settings.s3, "Key": f"countermand/{digest}"}

    async def put(self, digest: str, content: bytes) -> None:
        where = self._object(digest)
        await asyncio.to_thread(lambda: self._client.put_object(**where, Body=content))

    async def get(self, digest: str) -> bytes:
        where = self._object(digest)
        reply = await asyncio.to_thread(lambda: self._client.get_object(**where))
        return bytes(await asyncio.to_thread(reply["Body"].read))
