"""Where Temporal's external storage keeps large values: a folder, or an S3 bucket."""

import asyncio
import contextlib
import hashlib
import importlib.util
import os
import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    ExternalStorage,
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
)

from countermand.model import limits
from countermand.model.errors import ConfigError, Lost, Unavailable, describe
from countermand.settings.config import StoreSettings

Area = Literal["", "set-aside", "namespaces"]
"""Values are in the first. A clean-up moves them to the second before it removes them."""
DIGEST = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class Stored:
    name: str
    size: int
    written: float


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


def stores_of(converter: DataConverter) -> list["ContentStore"]:
    """New values go to the last. There are none if the user brought a storage of their own."""
    drivers = converter.external_storage.drivers if converter.external_storage else ()
    return [driver for driver in drivers if isinstance(driver, ContentStore)]


def data_folder() -> Path:
    """The same for all of one user's processes, whatever folder each was started in."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "countermand"


class ContentStore(StorageDriver):
    """Keeps each value under its SHA-256, so a write can be repeated and a read checked."""

    def __init__(self) -> None:
        self._missing_since: dict[str, float] = {}

    async def put(self, name: str, content: bytes, area: Area = "") -> None:
        """To put what is there already counts as writing it now."""
        raise NotImplementedError

    async def get(self, name: str, area: Area = "") -> bytes:
        raise NotImplementedError

    async def contents(self, area: Area) -> list[Stored]:
        raise NotImplementedError

    async def move(self, name: str, source: Area, target: Area) -> None:
        """It is in one area or the other throughout, and counts as written now."""
        raise NotImplementedError

    async def delete(self, name: str, area: Area) -> None:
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

    async def find(self, digest: str) -> bytes:
        """Wherever it is. A clean-up may put it back between the first look and the second."""
        for area in ("", "set-aside"):
            try:
                return await self.get(digest, area)
            except Exception as error:
                if not self.is_missing(error):
                    raise
        return await self.get(digest)

    async def _fetch(self, digest: str) -> Payload:
        if not DIGEST.fullmatch(digest):
            raise Unavailable(f"a reference into {self} is malformed")
        try:
            content = await self.find(digest)
        except Exception as error:
            raise self._unreadable(digest, error) from None
        if digest in self._missing_since:
            self._missing_since.clear()  # The store is back.
        if hashlib.sha256(content).hexdigest() != digest:
            raise Lost(f"{digest} in {self} is damaged; restore it from a backup")
        return Payload.FromString(content)

    def _unreadable(self, digest: str, error: Exception) -> Unavailable:
        message = (
            f"cannot read from {self}: {describe(error)}; "
            "every worker and client needs the same `store` in its config"
        )
        if not self.is_missing(error):
            return Unavailable(message)
        lost, now = Lost(message), time.monotonic()
        lost.may_return = now - self._missing_since.setdefault(digest, now) < limits.STORE_WAIT
        return lost


class Folder(ContentStore):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def __str__(self) -> str:
        return f"the store in {self._path}"

    def name(self) -> str:
        return "countermand.folder"

    async def put(self, name: str, content: bytes, area: Area = "") -> None:
        await asyncio.to_thread(self._write, self._file(name, area), content)

    async def get(self, name: str, area: Area = "") -> bytes:
        return await asyncio.to_thread(self._file(name, area).read_bytes)

    async def contents(self, area: Area) -> list[Stored]:
        return await asyncio.to_thread(self._list, area)

    async def move(self, name: str, source: Area, target: Area) -> None:
        await asyncio.to_thread(self._move, self._file(name, source), self._file(name, target))

    async def delete(self, name: str, area: Area) -> None:
        await asyncio.to_thread(self._file(name, area).unlink, missing_ok=True)

    def _file(self, name: str, area: Area) -> Path:
        return self._path / (area or name[:2]) / name

    def _list(self, area: Area) -> list[Stored]:
        found = []
        for folder in self._path.glob(area or "??"):
            for path in folder.iterdir():  # Unlike `glob`, it raises if it may not read.
                with contextlib.suppress(FileNotFoundError):
                    if path == self._file(path.name, area) and path.is_file():
                        facts = path.stat()
                        found.append(Stored(path.name, facts.st_size, facts.st_mtime))
        return found

    def _move(self, source: Path, target: Path) -> None:
        target.parent.mkdir(exist_ok=True)
        os.utime(source)
        source.replace(target)

    def _write(self, path: Path, content: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)  # Not `touch`, which after a clean-up would leave an empty file.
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
